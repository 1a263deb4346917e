"""Submit and follow jobs on a gpuyard portal. These names are public; other submodules are not."""

from gpuyard import huggingface
from gpuyard.batches import PartlySubmittedError, Submission
from gpuyard.client import Client
from gpuyard.errors import ApiError, GpuyardError
from gpuyard.fields import Fields
from gpuyard.job import Job
from gpuyard.job_folder import JobFolder
from gpuyard.progress import report

__all__ = [
    "ApiError",
    "Client",
    "Fields",
    "GpuyardError",
    "Job",
    "JobFolder",
    "PartlySubmittedError",
    "Submission",
    "huggingface",
    "report",
]
