"""All that needs PyTorch. Nothing imports this until a model is profiled or trained."""
