"""What `bidwire up` runs, as stored for its supervisor, for `down` and for the next `up`."""

from pathlib import Path

import msgspec

from bidwire.home.stored import Versioned, read_stored
from bidwire_shared.runtime.daemon_log import LogFormat
from bidwire_shared.runtime.durable import write_whole

VERSION = 1
# Set to the plan's folder in each child, which is how they are found when their supervisor is gone.
MARK = "BIDWIRE_STARTED_BY"


class Child(msgspec.Struct, frozen=True):
    """Without a `log` file it writes to the supervisor's stderr."""

    name: str
    command: list[str]
    log: str | None = None


class Plan(Versioned, frozen=True):
    """`children` start in order, NATS first, and stop in reverse. `remove_on_stop` are files.

    `flags` is only read: earlier releases put those of `up` there, each as one word.
    """

    port: int
    log_format: LogFormat
    children: list[Child]
    node_name: str | None = None
    node_state_dir: str | None = None
    remove_on_stop: list[str] = []
    flags: list[str] = []


def plan_path(folder: Path) -> Path:
    return folder / "plan.json"


def read_plan(folder: Path) -> Plan | None:
    return read_stored(plan_path(folder), Plan, VERSION, "remove it and run `bidwire up` again")


def write_plan(folder: Path, plan: Plan) -> None:
    write_whole(plan_path(folder), msgspec.json.encode(plan))
