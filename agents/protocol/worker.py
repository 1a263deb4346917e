"""What the portal, the agent and the supervisor all know of a worker. Standard library alone."""

from typing import Literal

Cause = Literal[
    "exit",
    "warned",  # it exited after the warning for its time limit
    "signal",
    "host_memory",
    "gpu_memory",
    "time_limit",
    "stopped",
    "launch_error",
    "lost",
    "requeue",
    "lease",
]

# The strongest means that keeps a worker within its share of a GPU. Blank for whole GPUs.
KeptBy = Literal["", "driver", "watchdog"]

SignalTarget = Literal["handlers", "main", "all"]

# Who gets a signal that a person sends: the tasks of srun, the first process, or all.
SignalScope = Literal["steps", "script", "all"]
REQUEUE = "REQUEUE"  # in place of a signal's name: end this attempt, to be queued again

EXITS = ("exit", "warned")

GPU_MEMORY_MESSAGES = (
    b"CUDA out of memory",
    b"CUDA error: out of memory",
    b"CUDA_ERROR_OUT_OF_MEMORY",
    b"cudaErrorMemoryAllocation",
    b"CUBLAS_STATUS_ALLOC_FAILED",
    b"CUDNN_STATUS_ALLOC_FAILED",
    b"RESOURCE_EXHAUSTED: Out of memory",
    b"OOM when allocating tensor",
)

WORKER_VARIABLE = "GPUYARD_WORKER_KEY"
JOB_FOLDER_VARIABLE = "GPUYARD_JOB_DIR"  # its scratch folder, with Slurm's commands in bin/
GPU_MEMORY_VARIABLE = "GPUYARD_GPU_MEMORY_MIB"  # only for a share of a GPU

# The agent sets these for every job, so a submission may not.
RESERVED_VARIABLES = frozenset(
    {
        "CUDA_DEVICE_ORDER",
        "CUDA_VISIBLE_DEVICES",
        "GPUYARD_ATTEMPT",
        "GPUYARD_CPUS",
        "GPUYARD_CURVES_FILE",
        GPU_MEMORY_VARIABLE,
        "GPUYARD_GPU_UUIDS",
        "GPUYARD_JOB_ID",
        "GPUYARD_NODE",
        "GPUYARD_NODES",
        "GPUYARD_NODE_VARIABLES",
        "GPUYARD_PROGRESS_FILE",
        "GPUYARD_SECRETS",
        "GPUYARD_RESUME_DIR",
        "GPUYARD_WARNING_SIGNAL",
        JOB_FOLDER_VARIABLE,
        WORKER_VARIABLE,
    }
)
