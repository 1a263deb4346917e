"""Split a model over GPUs, and train it. These names are public; submodules are not."""

from gpuyard.planner.errors import PlanError
from gpuyard.planner.training import Training, load_weights

__all__ = ["PlanError", "Training", "load_weights"]
