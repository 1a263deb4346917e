"""Run jobs on a production site while its parts fail, and check that nothing was lost.

    python -m benchmarks.chaos [--jobs 2000] [--seed 1 2 3 4 5] [--at-once 2]

It needs root, PostgreSQL's and Redis's programs, git's history, and no GPU: those are simulated.
"""

import argparse
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path

from benchmarks.chaos.run import Result, run
from benchmarks.chaos.stack import ROOT

LAST_RELEASE = "80fb2bf"
SHOWN = 5


def main() -> None:
    options = _options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with multiprocessing.Pool(options.at_once, maxtasksperchild=1) as processes:
        verdicts = processes.map(partial(_try_seed, options), options.seed, chunksize=1)
    print(*(verdict for _, verdict in verdicts), sep="\n")
    sys.exit(not all(is_clean for is_clean, _ in verdicts))


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2000, help="for each seed")
    parser.add_argument("--seed", type=int, nargs="+", default=[1], help="one run for each")
    parser.add_argument("--at-once", type=int, default=1, help="so many runs side by side")
    parser.add_argument("--minutes", type=float, default="inf", help="submit for no longer")
    parser.add_argument("--upgrade-from", default=LAST_RELEASE, metavar="COMMIT")
    parser.add_argument("--no-upgrade", dest="upgrade_from", action="store_const", const="")
    parser.add_argument("--keep", action="store_true", help="keep the logs of a clean run too")
    options = parser.parse_args()
    if os.geteuid() != 0:
        parser.error("it must run as root, to mount the disks that it fills")
    if options.jobs < 1 or options.at_once < 1:
        parser.error("--jobs and --at-once must be at least 1")
    known = ["git", "cat-file", "-e", f"{options.upgrade_from}^{{commit}}"]
    if options.upgrade_from and subprocess.call(known, cwd=ROOT, stderr=subprocess.DEVNULL):
        parser.error(f"git does not have {options.upgrade_from}: fetch it, or add --no-upgrade")
    return options


def _try_seed(options: argparse.Namespace, seed: int) -> tuple[bool, str]:
    """Whether it was clean, and one line about it. A run that breaks off is not clean."""
    signal.signal(signal.SIGINT, lambda *_: None)  # the pool passes it on once, as SIGTERM
    folder = Path(tempfile.mkdtemp(prefix=f"gpuyard-chaos-{seed}-"))
    folder.chmod(0o755)
    print(f"Seed {seed}: its logs and ledger are in {folder}", flush=True)
    try:
        result = run(folder, options.jobs, seed, 60 * options.minutes, options.upgrade_from)
    except Exception:
        shown = whole = traceback.format_exc()
        is_clean, verdict = False, "it broke off"
    else:
        shown, whole = _report(result, SHOWN), _report(result, None)
        found = sum(map(len, result.violations.values()))
        jobs, faults = result.figures["jobs acknowledged"], result.faults.total()
        is_clean, verdict = not found, f"{jobs} jobs, {faults} faults, {found} violations"
    (folder / "report.txt").write_text(whole)
    print(f"\nSeed {seed}\n{shown}", flush=True)
    if is_clean and not options.keep:
        shutil.rmtree(folder)
        return True, f"Seed {seed}: {verdict}."
    return is_clean, f"Seed {seed}: {verdict}. See {folder}"


def _report(result: Result, at_most: int | None) -> str:
    figures = result.figures | dict(sorted(result.faults.items()))
    lines = [f"{name:36}{value}" for name, value in figures.items()]
    for name, found in result.violations.items():
        lines += [f"{name:36}{len(found)}", *(f"    {each}" for each in found[:at_most])]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    main()
