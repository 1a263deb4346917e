"""Run jobs on a production site while its parts fail, and check that nothing was lost.

    python -m benchmarks.chaos [--jobs 2000] [--seed N]

It needs root, PostgreSQL's and Redis's programs, and no GPU: those are simulated.
"""

import argparse
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks.chaos.run import run

SHOWN = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--minutes", type=float, default="inf", help="submit for no longer")
    parser.add_argument("--keep", action="store_true", help="keep the logs of a clean run too")
    options = parser.parse_args()
    if os.geteuid() != 0:
        parser.error("it must run as root, to mount the disks that it fills")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix="gpuyard-chaos-"))
    folder.chmod(0o755)
    print(f"Logs and the ledger are in {folder}", flush=True)
    result = run(folder, options.jobs, options.seed, 60 * options.minutes)
    for name, value in (result.figures | dict(sorted(result.faults.items()))).items():
        print(f"{name:36}{value}")
    for name, found in result.violations.items():
        print(f"{name:36}{len(found)}", *found[:SHOWN], sep="\n    ")
    if any(result.violations.values()):
        sys.exit(1)
    if not options.keep:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
