"""A task that is killed at seeded moments while it writes checkpoints never resumes from a torn one.

`make test-kills` sets CHECKPOINT_KILLS to 200.
"""

import os
import sys
from pathlib import Path

import pytest

from tests.e2e.errands import errands  # noqa: F401
from tests.e2e.long_runs import finds

STYLES = ("in-place", "several", "renamed", "folders", "stalling", "logging")
KILLS_EACH = 2
TASKS = int(os.environ.get("CHECKPOINT_KILLS", "24")) // KILLS_EACH


@pytest.mark.timeout(1000)
def test_no_attempt_resumes_from_a_torn_checkpoint(errands):  # noqa: F811
    errands.add_node("a", "--cpu=12")
    job = errands.submit(
        command=(sys.executable, "-S", str(Path(__file__).with_name("torn_writer.py")), "{{style}}", "2"),
        matrix={"style": tuple(STYLES[index % len(STYLES)] for index in range(TASKS))},
        count=TASKS,
        checkpoint="ckpt",
        checkpoint_every_s=0.5,
        retries=KILLS_EACH,
    )
    assert job.wait(900).state == "succeeded"
    runs = [finds(job, index) for index in range(TASKS)]
    assert [(STYLES[index % len(STYLES)], run) for index, run in enumerate(runs) if "torn" in run] == []
    steps = [list(map(int, run)) for run in runs]
    assert all(len(run) == KILLS_EACH + 1 and run == sorted(run) for run in steps)
    # Saving nothing would pass all of the above.
    assert sum(run[-1] > 0 for run in steps) >= TASKS // 6
    print({style: [run[-1] for run in steps[at :: len(STYLES)]] for at, style in enumerate(STYLES)})
