"""Reads and writes a job's `volumes`."""

from collections.abc import Mapping

from bidwire.jobfile.values import inside, is_unset, name, one_of, text, texts
from bidwire_shared.errors import InputError
from bidwire_shared.model.units import exact_size, parse_size, quoted
from bidwire_shared.model.volumes import KINDS, MAX_VOLUMES, VolumeRequest


def volumes(value: object) -> tuple[VolumeRequest, ...]:
    """Texts of the form NAME=SIZE[:KIND][:TARGET], or a map from each name to the rest."""
    if isinstance(value, Mapping):
        typed = tuple(f"{text(key)}={text(rest)}" for key, rest in value.items() if not is_unset(rest))
    else:
        typed = texts(value)
    if len(typed) > MAX_VOLUMES:
        raise InputError(f"{len(typed):,} volumes are above the limit of {MAX_VOLUMES}")
    return () if [each.strip().lower() for each in typed] == ["none"] else tuple(map(_volume, typed))


def _volume(typed: str) -> VolumeRequest:
    own, equals, rest = typed.partition("=")
    size, *options = (part.strip() for part in rest.split(":"))
    target = name(options.pop()) if options and options[-1].startswith("/") else ""
    if not equals or options[1:] or "/" in size:
        mount = ". For a folder of the node, use --mount" if "/" in (size if equals else own) else ""
        raise InputError(
            f"{quoted(typed)} is not a volume: write NAME=SIZE[:{'|'.join(KINDS)}],"
            f" such as cache=100GiB:ssd{mount}"
        )
    with inside(quoted(own.strip())):
        word = one_of(*KINDS)(options[0]) if options else "shared"
        return VolumeRequest(
            name(own), parse_size(size), next(kind for kind in KINDS if kind == word), target
        )


def write_volumes(requests: tuple[VolumeRequest, ...]) -> list[str]:
    return [
        ":".join(filter(None, (f"{each.name}={exact_size(each.size_bytes)}", each.kind, each.target)))
        for each in requests
    ]
