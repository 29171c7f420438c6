"""What an agent has learnt about its GPUs that the driver will not tell the next agent."""

from pathlib import Path

import msgspec

from bidwire_node.events import ExitOverride
from bidwire_shared.errors import ClusterError
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.runtime.durable import write_whole
from bidwire_shared.runtime.host_id import boot_id
from bidwire_shared.wire import MALFORMED

VERSION = 1


class Failure(msgspec.Struct, frozen=True):
    """A device's latest fatal error. `until` is in monotonic time, and `times` counts its errors."""

    error: str
    until: float
    times: int


class _Versioned(msgspec.Struct):
    version: int


class GpuRecord(_Versioned):
    """`failures` are by UUID, and last for one `boot`. `overrides` are by seq."""

    boot: str = ""
    failures: dict[str, Failure] = {}
    overrides: dict[int, ExitOverride] = msgspec.field(default={}, name="verdicts")


def read_record(state_dir: Path) -> GpuRecord:
    path, record = state_dir / "gpus.json", GpuRecord(VERSION)
    try:
        data = path.read_bytes()
        if msgspec.json.decode(data, type=_Versioned).version > VERSION:
            message = f"{path} was written by a newer Bidwire: upgrade Bidwire, or choose another --state-dir"
            raise ClusterError(message, "state_newer")
        record = msgspec.json.decode(data, type=GpuRecord)
    except FileNotFoundError:
        pass
    except (OSError, *MALFORMED) as error:
        log.warning("the GPUs' past errors cannot be read", path=str(path), error=str(error))
    if record.boot != boot_id():
        record.boot, record.failures = boot_id(), {}
    return record


def write_record(state_dir: Path, record: GpuRecord) -> None:
    """A full disk must not keep a bad card's tasks from being stopped, so this only warns."""
    path = state_dir / "gpus.json"
    try:
        write_whole(path, msgspec.json.encode(record))
    except OSError as error:
        log.warning("the GPUs' errors cannot be stored", path=str(path), error=error.strerror)
