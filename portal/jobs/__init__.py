"""Jobs, their attempts, workers and claims, and the one way to change each."""
