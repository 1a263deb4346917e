"""Submit and follow jobs on a gpuyard portal. These names are public; other submodules are not."""

from importlib import import_module
from typing import TYPE_CHECKING

# Each is imported when it is first used, so that a job which only reports loads no HTTP client.
_MODULES = {
    "ApiError": "errors",
    "Client": "client",
    "Fields": "fields",
    "GpuyardError": "errors",
    "Job": "job",
    "JobFolder": "job_folder",
    "PartlySubmittedError": "batches",
    "Submission": "batches",
    "huggingface": "huggingface",
    "report": "progress",
}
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

if TYPE_CHECKING:
    from gpuyard import huggingface
    from gpuyard.batches import PartlySubmittedError, Submission
    from gpuyard.client import Client
    from gpuyard.errors import ApiError, GpuyardError
    from gpuyard.fields import Fields
    from gpuyard.job import Job
    from gpuyard.job_folder import JobFolder
    from gpuyard.progress import report
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'gpuyard' has no attribute {name!r}")
        module = import_module(f"gpuyard.{_MODULES[name]}")
        globals()[name] = found = module if name == _MODULES[name] else getattr(module, name)
        return found

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
