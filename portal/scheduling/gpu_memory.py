"""Why a job failed for want of GPU memory, and what to ask for instead."""

from portal.jobs.models import Job, Worker
from portal.monitoring.telemetry import share_advice
from scheduler import wording
from scheduler.gpu_shares import WHOLE_GPU, as_gpus, memory_of


def explain(job: Job, worker: Worker) -> str:
    node, used_mib = worker.node, worker.over_share_mib
    claim = worker.claims.filter(share__lt=WHOLE_GPU).select_related("gpu").first()
    if claim is None:
        return f"Ran out of GPU memory on {node}. Try a smaller batch or a larger GPU."
    card_mib, allowed_mib = claim.gpu.memory_mib or 0, claim.memory_limit_mib or 0
    allowed = wording.memory(allowed_mib)
    if used_mib is None:
        return (
            f"Ran out of GPU memory on {node}, with a share of {allowed}. "
            "Try a smaller batch or a larger share."
        )
    if (used := wording.memory(used_mib)) == allowed:
        used, allowed = f"{used_mib:,} MiB", f"{allowed_mib:,} MiB"
    what = "simulated GPU memory" if node.simulated else "GPU memory"
    no_retry = " It is not retried with the same share." * bool(job.resources.retries)
    return (
        f"Stopped on {node}: it used {used} of {what}, and its share is {allowed}. "
        f"Use less, or ask for {_enough(job, used_mib, card_mib)}.{no_retry}"
    )


def _enough(job: Job, used_mib: int, card_mib: int) -> str:
    """It was stopped while it may still have been growing."""
    share = share_advice.share_with_headroom(used_mib, card_mib)
    gib = share_advice.gib_with_headroom(used_mib)
    if share >= WHOLE_GPU or gib * 1024 > memory_of(WHOLE_GPU, card_mib):
        return "a whole GPU"
    if job.resources.shared_gpu_memory_gib:
        return f"a share of {gib} GiB or more"
    return f"{as_gpus(share)} of a GPU or more"
