"""Reads the requester's configuration file."""

import os
import re
import unicodedata
from functools import partial
from pathlib import Path

from bidwire_requester.autoscale.table import read_pools
from bidwire_requester.config.settings import Config
from bidwire_requester.config.table import Reader, duration, read_table, whole
from bidwire_shared.errors import InputError
from bidwire_shared.model.job_check import parse_version
from bidwire_shared.model.units import exact_size, parse_size
from bidwire_shared.text import printable

_MAX_FILE_BYTES = 2**20


def _size(value: object) -> int:
    size, least = parse_size(str(value)), 2**20
    if size < least:
        raise InputError(f"it must be at least {exact_size(least)}")
    return size


def _version(value: object) -> str:
    if not isinstance(value, str):
        raise InputError('write a version in quotes, such as "0.1.0"')
    if not value.strip():
        return ""
    return str(parse_version(value))


# Each key of the file, with its field and its reader.
_KEYS: dict[str, tuple[str, Reader]] = {
    "min_version": ("min_version", _version),
    "over_ask": ("over_ask", partial(whole, 1, 1000)),
    "lost_after": ("lost_after_s", partial(duration, 1)),
    "restart_grace": ("restart_grace_s", partial(duration, 0)),
    "replicas": ("replicas", partial(whole, 1, 5)),
    "keep_jobs": ("keep_jobs", partial(whole, 1, 10**8)),
    "keep_tasks": ("keep_tasks", partial(whole, 1, 10**9)),
    "keep_jobs_for": ("keep_jobs_s", partial(duration, 1)),
    "keep_logs_for": ("keep_logs_s", partial(duration, 1)),
    "keep_logs_size": ("keep_logs_bytes", _size),
    "keep_bids_for": ("keep_bids_s", partial(duration, 1)),
    "keep_bids_size": ("keep_bids_bytes", _size),
    "keep_files_for": ("keep_files_s", partial(duration, 1)),
    "keep_files_size": ("keep_files_bytes", _size),
    "keep_unfetched_for": ("keep_unfetched_s", partial(duration, 1)),
    "reserve_after": ("reserve_after_s", partial(duration, 0)),
    "max_queued_jobs": ("max_queued_jobs", partial(whole, 1, 10**8)),
}


def load_config(path: str | os.PathLike[str] | None) -> Config:
    """The file's settings over the defaults. Keys ignore letter case, and `-` is `_`."""
    if path is None:
        return Config()
    try:
        return _settings(_read(Path(path)), Path(path).absolute().parent)
    except InputError as error:
        raise InputError(f"{printable(str(path))}: {error}") from None


def _read(path: Path) -> dict[str, object]:
    import tomllib  # A temporary cluster reads no file, and should start quickly.

    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise InputError(f"it is above the limit of {exact_size(_MAX_FILE_BYTES)} for a configuration")
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError("it is not UTF-8 text: save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        fix = _stray_character(data.decode("utf-8-sig"), str(error)) or 'A line reads like lost_after = "60s"'
        raise InputError(f"it is not valid TOML: {error}. {fix}") from None


def _stray_character(text: str, error: str) -> str | None:
    """Names what a paste left at the error's place, which may not show. The line itself may hold a secret."""
    if not (place := re.search(r"at line (\d+), column (\d+)", error)):
        return None
    found = text.split("\n")[int(place[1]) - 1].removesuffix("\r")[int(place[2]) - 1 :][:1]
    if found == "\r":
        return "Its lines end in a lone carriage return: save it with Unix or Windows line endings"
    if found == "`":
        return "Remove the backticks, which are Markdown"
    if not found.isascii():
        return f"There is a {unicodedata.name(found, ascii(found))}: type it again as plain ASCII"
    return None


def _settings(table: dict[str, object], folder: Path) -> Config:
    readers = {key: read for key, (_, read) in _KEYS.items()}
    found = read_table(table, readers | {"pools": partial(read_pools, folder, _KEYS.keys())})
    return Config(pools=found.pop("pools", {}), **{_KEYS[key][0]: value for key, value in found.items()})
