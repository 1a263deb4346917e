"""What one user's floods cost another user, with the server's processes under a memory cap.

    python -m benchmarks.floods [--cap-mib 1024] [--seconds 20]

It needs root, and PostgreSQL's and Redis's programs.
"""

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.floods.run import run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cap-mib", type=int, default=1024)
    parser.add_argument("--seconds", type=float, default=20, help="of each flood")
    options = parser.parse_args()
    if os.geteuid() != 0:
        parser.error("it must run as root, to make a cgroup")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="gpuyard-floods-") as name:
        Path(name).chmod(0o755)
        result = run(Path(name), options.cap_mib, options.seconds)
    quiet_s = median(result.trials["none"].rounds_s)
    print(f"{'flood':16}{'round':>9}{'ratio':>7}{'slowest':>10}{'memory':>11}  flooder's answers")
    for kind, trial in result.trials.items():
        usual_s, answers = median(trial.rounds_s), dict(sorted(trial.answers.items()))
        print(
            f"{kind:16}{usual_s:7.2f} s{usual_s / quiet_s:7.1f}{max(trial.rounds_s):8.2f} s"
            f"{trial.memory_mib:7} MiB  {answers}"
        )
    if result.crashes or result.ran_out_of_memory:
        sys.exit("\n".join(["The server did not survive.", *result.crashes]))


if __name__ == "__main__":
    main()
