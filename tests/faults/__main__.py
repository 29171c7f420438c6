"""Runs the fault simulation for many seeds: python -m tests.faults --seeds 10000."""

import argparse
import multiprocessing
import sys
import time
import traceback
from functools import partial

from tests.faults import gangs, scenario, sharing


def failure_of(run_seed, seed):
    try:
        run_seed(seed)
    except Exception:
        return f"seed {seed} fails:\n{traceback.format_exc(-3)[:3000]}"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--sharing", action="store_true", help="several owners on a full cluster")
    parser.add_argument("--gangs", action="store_true", help="tasks across nodes")
    parser.add_argument("--processes", type=int)
    arguments = parser.parse_args()
    began = time.monotonic()
    with multiprocessing.Pool(arguments.processes) as pool:
        seeds = range(arguments.first, arguments.first + arguments.seeds)
        story = gangs if arguments.gangs else sharing if arguments.sharing else scenario
        run = partial(failure_of, story.run_seed)
        failures = [failure for failure in pool.imap(run, seeds, 20) if failure]
    print(*failures[:5], sep="\n")
    print(f"{len(failures)} of {arguments.seeds} seeds failed, in {time.monotonic() - began:.0f} s")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
