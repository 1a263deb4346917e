"""`python -m gpuyard.planner.torchrun`: torchrun, with its arguments but not its tracebacks.

A rank has said why it stopped. torchrun would bury that, even after a checkpoint on request.
"""

import logging
import sys

from gpuyard.planner.errors import PlanError, require


def main() -> None:
    try:
        require("torch", f"Training with {sys.executable}")
    except PlanError as error:
        sys.exit(str(error))
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    try:
        run.run(run.parse_args(sys.argv[1:]))
    except SignalException as error:
        sys.exit(128 + error.sigval)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            print(f"Rank {rank} was killed by {failure.signal_name()}.", file=sys.stderr)
        sys.exit(failure.exitcode if failure.exitcode > 0 else 128 - failure.exitcode)


if __name__ == "__main__":
    main()
