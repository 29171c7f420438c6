"""The caller's variables that a script gets. Any may be a token, so together they are a secret of its job."""

import base64
import json
import os
import re
import zlib
from collections.abc import Mapping

from msgspec.structs import replace

from bidwire.slurm.runtime import layout
from bidwire.slurm.runtime.arguments import Option
from bidwire.slurm.runtime.values import exported
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.secrets import MAX_SECRETS_BYTES
from bidwire_shared.model.units import format_size

# What describes the caller's machine or job, and Bidwire's own, among which are the caller's credentials.
_STAYS_HERE = re.compile(
    r"BIDWIRE_(?!(HOME|PREFIX|URL|CREDENTIALS)\Z).*|SLURMD?_.*|CUDA_(VISIBLE_DEVICES|DEVICE_ORDER)|HOSTNAME|(OLD)?PWD|_",
    re.DOTALL,
)
# A node holds back output that could be the start of a secret, so this one starts as no prompt ends.
# Decoding passes over it.
_UNPRINTED = "\x01"


def callers_environment(export: Option | None) -> dict[str, str]:
    everything, named = exported(export, os.environ)
    env = {
        name: value for name, value in os.environ.items() if everything and not _STAYS_HERE.fullmatch(name)
    }
    if "@" in env.get("BIDWIRE_URL", ""):  # It has a password.
        del env["BIDWIRE_URL"]
    if layout.SETTING + "THREADS" in os.environ:
        # This is itself a script's job, and what its node set for it is not for the next one.
        nodes = dict.fromkeys(os.environ[layout.SETTING + "THREADS"].split(), os.environ.get("BIDWIRE_CPUS"))
        nodes |= json.loads(os.environ.get(layout.MEETING, "{}"))
        env = {name: value for name, value in env.items() if name != "BASH_ENV" and nodes.get(name) != value}
    return env | named


def as_secret(env: Mapping[str, str]) -> str:
    packed = _UNPRINTED + base64.b64encode(zlib.compress(json.dumps(env).encode())).decode()
    if len(packed) > MAX_SECRETS_BYTES:
        largest = max(env, key=lambda name: len(env[name]))
        raise InputError(
            f"your environment is above the limit of {format_size(MAX_SECRETS_BYTES)} even when compressed:"
            f" unset {largest}, which is its largest variable, or name those that you need in --export"
        )
    return packed


def with_given_names(spec: JobSpec) -> JobSpec:
    """Tells the runtime which variables the job itself sets, since the caller's give way to those."""
    given = " ".join(
        name for name in (*spec.env, *spec.secrets) if not name.startswith(("SLURM_", "BIDWIRE_"))
    )
    return replace(spec, env=spec.env | {layout.SETTING + "GIVEN": given}) if given else spec
