"""Reads the requester's configuration file."""

import os
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from bidwire_requester.autoscale.table import read_pools
from bidwire_requester.config.secrets_key import SecretsKey
from bidwire_requester.config.settings import Config
from bidwire_requester.config.sharing import PREEMPTION_KEYS, read_preemption, read_users
from bidwire_requester.config.table import Reader, converted, duration, key_of, read_table, table, whole
from bidwire_shared.errors import InputError
from bidwire_shared.files.text_file import parse_toml, read_text
from bidwire_shared.model.job_check import parse_version
from bidwire_shared.model.node_description import parse_name
from bidwire_shared.model.units import exact_size, parse_size
from bidwire_shared.model.webhook import Webhook, parse_allowed
from bidwire_shared.protocol.subjects import subject_id
from bidwire_shared.runtime.durable import write_once
from bidwire_shared.text import printable

_MAX_FILE_BYTES = 2**20
_MAX_DEPTH = 16


def _size(value: object) -> int:
    size, least = parse_size(str(value)), 2**20
    if size < least:
        raise InputError(f"it must be at least {exact_size(least)}")
    return size


def _version(value: object) -> str:
    typed = converted(value, str, 'a version in quotes, such as "0.1.0"')
    return str(parse_version(typed)) if typed.strip() else ""


def _client(value: object) -> str:
    return subject_id(parse_name(converted(value, str, 'a client\'s name in quotes, such as "ada"')))


def _webhooks(value: object) -> tuple[Webhook, ...]:
    example = 'a list of addresses, such as ["https://hooks.slack.com"]'
    return tuple(map(parse_allowed, converted(value, list[str], example)))


def _path(folder: Path, value: object) -> Path:
    return folder / os.path.expanduser(converted(value, str, "a file's path in quotes"))


# Each key of the file, with its field and its reader.
_KEYS: dict[str, tuple[str, Reader]] = {
    "owner": ("owner", _client),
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
    "keep_series_size": ("keep_series_bytes", _size),
    "keep_files_for": ("keep_files_s", partial(duration, 1)),
    "keep_files_size": ("keep_files_bytes", _size),
    "keep_unfetched_for": ("keep_unfetched_s", partial(duration, 1)),
    "allow_notify": ("allow_notify", _webhooks),
    "reserve_after": ("reserve_after_s", partial(duration, 0)),
    "max_queued_jobs": ("max_queued_jobs", partial(whole, 1, 10**8)),
}


def load_config(path: str | os.PathLike[str] | None) -> Config:
    """The file's settings over the defaults. Keys ignore letter case, and `-` is `_`."""
    if path is None:
        return Config()
    path = Path(path)
    readers = {key: read for key, (_, read) in _KEYS.items()}
    readers["pools"] = partial(read_pools, path.absolute().parent, _KEYS.keys())
    readers["secrets_key"] = partial(_path, path.absolute().parent)
    readers["users"] = partial(read_users, _KEYS.keys())
    readers["preemption"] = partial(read_preemption, _KEYS.keys())
    try:
        text = read_text(str(path.absolute()), "configuration", _MAX_FILE_BYTES)
        document = parse_toml(text, _MAX_DEPTH)
        for key in PREEMPTION_KEYS.keys() & map(key_of, table(document)):
            raise InputError(f"{key} belongs below a [preemption] header")
        found = read_table(document, readers)
    except InputError as error:
        raise InputError(f"{printable(str(path))}: {error}") from None
    pools, key_file = found.pop("pools", {}), found.pop("secrets_key", None)
    users, fields = found.pop("users", {}), found.pop("preemption", {})
    fields |= {_KEYS[key][0]: value for key, value in found.items()}
    return Config(pools=pools, users=users, secrets_key_file=key_file, **fields)


def with_secrets_key(config: Config, default_file: Path) -> Config:
    """The first start makes the key."""
    path = config.secrets_key_file or default_file
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        write_once(path, SecretsKey().stored_form())
        return replace(config, secrets_key=SecretsKey.read(path))
    except OSError as error:
        raise InputError(
            f"cannot keep the key for secrets in {path}: {error.strerror}. Name another file as"
            " secrets_key in the configuration, or set BIDWIRE_HOME"
        ) from None
