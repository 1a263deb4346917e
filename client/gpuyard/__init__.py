"""Submit and follow jobs on a gpuyard portal. These names are public; submodules are not."""

from gpuyard.client import Client, Job
from gpuyard.errors import ApiError, GpuyardError
from gpuyard.progress import report

__all__ = ["ApiError", "Client", "GpuyardError", "Job", "report"]
