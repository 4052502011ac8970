"""A study through the real workflow: the time of each rule, of starting up, and the peak memory.

python -m benchmarks.workflow                # the default study, as `make run` runs it
python -m benchmarks.workflow --busy probes  # then again beside one busy process

Other arguments go to `spellscope run`.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_FINISHED = re.compile(r"finished in (\S+) s, with (\S+) s of loading")


def _megabytes(process):
    """Proportional: memory that forked jobs share counts once."""
    with suppress(psutil.Error):
        return process.memory_full_info().pss / 1e6
    return 0


def work_in(folder):
    """Each job's rule, and when it began to measure and ended. Loading comes first in a job."""
    for log in Path(folder, "logs").rglob("*.log"):
        if log.is_symlink() and (found := _FINISHED.search(log.read_text())):
            took, loading, end = *map(float, found.groups()), log.stat().st_mtime
            yield log.relative_to(folder).parts[1], end - took + loading, end


def covered(intervals):
    """The length of their union."""
    total, reached = 0, 0
    for start, end in sorted(intervals):
        total, reached = total + max(end - max(start, reached), 0), max(end, reached)
    return total


def run_study(folder, *arguments):
    """Print where the time went, and return the wall time and each rule's."""
    line = [sys.executable, "-c", "from spellscope.cli import main; main()", "run"]
    began, peak = time.monotonic(), 0
    driver = psutil.Popen([*line, "--directory", folder, *arguments, "--quiet", "host"])
    while driver.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(map(_megabytes, [driver, *driver.children(recursive=True)])))
        with suppress(psutil.TimeoutExpired):
            driver.wait(2)
    wall = time.monotonic() - began
    jobs, seconds = list(work_in(folder)), Counter()
    for rule, start, end in jobs:
        seconds[rule] += end - start
    print(*(f"{rule} | {own:.1f} s" for rule, own in seconds.most_common() if own >= 1), sep="\n")
    idle = wall - covered(job[1:] for job in jobs)
    print(f"start-up, loading and scheduling | {idle:.1f} s | {idle / wall:.0%}")
    print(f"whole run | {wall:.0f} s | {peak / 1e3:.1f} GB", flush=True)
    if driver.returncode:
        raise SystemExit("The study failed.")
    return wall, seconds


@contextmanager
def busy_neighbour():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--busy", action="store_true")
    parser.add_argument("--keep", type=Path, help="a new folder for the study")
    args, rest = parser.parse_known_args()
    if args.keep:
        args.keep.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        alone, _ = run_study(args.keep or first, *rest)
        if args.busy:
            with busy_neighbour():
                print(f"beside a busy process | {run_study(second, *rest)[0] / alone:.2f}× as long")


if __name__ == "__main__":
    main()
