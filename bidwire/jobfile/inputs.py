"""Reads where a job's files come from and go to: inputs, uploads, mounts, the module and the publisher."""

import binascii
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bidwire.jobfile.values import LocalPath, absolute, entries, inside, items, text, texts
from bidwire_shared.errors import InputError
from bidwire_shared.model.file_check import parts_of, shown_address
from bidwire_shared.model.job import Input, Mount
from bidwire_shared.model.units import quoted

MAX_INPUTS = 256

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://|(upload|job|data|file|https?|s3):", re.IGNORECASE)


class TypedInput(NamedTuple):
    """An input as it was written. Its source may start with a placeholder, so it is read with the sweep."""

    source: str
    target: str | None
    folder: str
    data: bytes = b""
    sha256: str = ""


def inputs(value: object, folder: str) -> tuple[TypedInput, ...]:
    if len(items(value)) > MAX_INPUTS:
        raise InputError(
            f"{len(items(value)):,} inputs are above the limit of {MAX_INPUTS}: fetch a whole folder"
        )
    return tuple(
        _from_map(item, folder) if isinstance(item, Mapping) else _from_text(_source(item), folder)
        for item in items(value)
    )


def uploads(value: object, folder: str) -> tuple[TypedInput, ...]:
    return inputs([f"upload:{path}" for path in texts(value)], folder)


def mounts(value: object, folder: str) -> tuple[Mount, ...]:
    return tuple(_mount(typed, folder) for typed in texts(value))


def write_mounts(found: tuple[Mount, ...]) -> list[str]:
    return [f"{mount.source}:{mount.target}{':ro' if mount.read_only else ''}" for mount in found]


def publish(value: object, folder: str) -> str:
    """A bare word is no folder, since it is more often a misspelt `cluster`."""
    typed = text(value)
    if typed.startswith(("/", ".", "~")) or isinstance(value, os.PathLike):
        return f"file://{_full_path(typed, folder)}"
    return "cluster" if typed.strip().lower() == "cluster" else _with_lower_scheme(typed)


def write_inputs(found: Sequence[Input]) -> list[dict[str, str]]:
    written = []
    for item in found:
        try:
            entry = {"source": item.source} if item.source else {"data": item.data.decode()}
        except UnicodeDecodeError:
            entry = {"source": f"data:;base64,{binascii.b2a_base64(item.data, newline=False).decode()}"}
        written.append(entry | {"target": item.target} | ({"sha256": item.sha256} if item.sha256 else {}))
    return written


def resolve(typed: TypedInput, matrix: Mapping[str, Sequence[str]]) -> Input:
    source, data, name = _with_lower_scheme(typed.source), typed.data, ""
    if source.startswith("data:"):
        source, data = "", _data_of(source)
    elif source.startswith("upload:"):
        path = _upload_path(source.removeprefix("upload:"), typed, is_sweep=bool(matrix))
        source = f"upload:{path}"
        if typed.target is None:
            # It keeps its place, so that a command which works here works in the task's folder too.
            name = os.path.relpath(path, _full_path(".", typed.folder))
            name = os.path.basename(path) if ".." in parts_of(name) else name
    elif source.startswith("job:"):
        name = source.removeprefix("job:").rstrip("/").rpartition("/")[2]
    elif source:
        if not _SCHEME.match(source):
            source = _listed_source(source, matrix) or f"file://{_full_path(source, typed.folder)}"
        name = _last_name(source, matrix)
    if source and typed.target is None and not name:
        raise InputError(f"the input {shown_address(source)} needs a target: write TARGET=SOURCE")
    # A hash does not say how the upload is stored, so it is kept from nodes that read only whole archives.
    in_parts = source.startswith("upload:") and bool(typed.sha256)
    target = name or "." if typed.target is None else typed.target
    return Input(source, target, data, typed.sha256, in_parts)


def with_module(module: LocalPath, found: tuple[Input, ...]) -> tuple[str, tuple[Input, ...]]:
    """The module's path in the task's folder, and the inputs with one that brings it if none does yet."""
    source = module.typed
    if not _SCHEME.match(source):
        parts, targets = parts_of(source), (parts_of(item.target) for item in found)
        is_brought = any(target and parts[: len(target)] == target for target in targets)
        if is_brought or not os.path.isfile(absolute(source, module.folder)):
            return source, found
        source = f"upload:{source}"
    target = "module.wasm" if source.lower().startswith("data:") else None
    item = resolve(TypedInput(source, target, module.folder), {})
    return item.target, found if item in found else (*found, item)


def _mount(typed: str, folder: str) -> Mount:
    parts = typed.split(":")
    mode = parts.pop().lower() if len(parts) > 1 and parts[-1].lower() in ("ro", "rw") else ""
    if len(parts) > 2 or not all(parts) or "source=" in typed or "src=" in typed:
        raise InputError(f"cannot read {quoted(typed)}: write PATH, PATH:TARGET or PATH:TARGET:ro")
    source = os.path.normpath(absolute(parts[0], folder))
    return Mount(source, parts[1] if parts[1:] else source, mode == "ro")


def _source(value: object) -> str:
    """A job's handle stands for all of its outputs."""
    return f"job:{value.id}" if hasattr(value, "id") else text(value)


def _from_text(typed: str, folder: str) -> TypedInput:
    target, equals, source = typed.partition("=")
    # An address may have an = in its query, and a path in a name such as year=2024.
    if not equals or _SCHEME.match(typed) or os.path.lexists(os.path.join(folder, typed)):
        return _with_source(TypedInput(typed, None, folder))
    return _with_source(TypedInput(source, target, folder))


def _with_source(typed: TypedInput) -> TypedInput:
    if not typed.source.strip():
        raise InputError("an input has no source: give an address or a path, or inline data")
    return typed


def _from_map(value: object, folder: str) -> TypedInput:
    found = {}
    for key, item in entries(value, ("source", "target", "data", "sha256")).items():
        if key == "data" and isinstance(item, bytes):
            found[key] = item.decode(errors="surrogateescape")
        else:
            with inside(key):
                found[key] = _source(item) if key == "source" else text(item)
    sha256 = found.get("sha256", "").strip().lower().removeprefix("sha256:")
    if "sha256" in found and not re.fullmatch(r"[0-9a-f]{64}", sha256):
        raise InputError(
            f"sha256: {quoted(found['sha256'])} is not a checksum: give its 64 hexadecimal digits"
        )
    if "data" not in found:
        return _with_source(TypedInput(found.get("source", ""), found.get("target"), folder, b"", sha256))
    if "source" in found:
        raise InputError("an input has both a source and data: keep one")
    return TypedInput("", found.get("target"), folder, _bytes_of(found["data"]), sha256)


def _bytes_of(data: str) -> bytes:
    try:
        return data.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise InputError("an input's data is not valid UTF-8: write it as data:;base64,...") from None


def _with_lower_scheme(address: str) -> str:
    scheme = _SCHEME.match(address)
    return scheme[0].lower() + address[scheme.end() :] if scheme else address


def _full_path(path: str, folder: str) -> str:
    return "/" + os.path.normpath(absolute(path, folder)).lstrip("/")


def _upload_path(path: str, typed: TypedInput, is_sweep: bool) -> str:
    if not path:
        raise InputError("the path to upload is empty: give a file or a folder, or . for this one")
    full = _full_path(path, typed.folder)
    if typed.sha256 or os.path.isfile(full) or os.path.isdir(full):
        return full
    if is_sweep and "{{" in path:
        fix = "an upload is the same for every task, so upload the folder that has all of the files"
    elif _SCHEME.match(path):
        fix = "give an address as an input (--input)"
    else:
        fix = "it is not a file or a folder" if os.path.exists(full) else f"there is no {quoted(full, 200)}"
    raise InputError(f"cannot upload {quoted(path)}: {fix}")


def _listed_source(source: str, matrix: Mapping[str, Sequence[str]]) -> str | None:
    """The source for one that starts with a placeholder, if its values are addresses or full paths."""
    match = re.match(r"\{\{ *([^{} ]+) *\}\}", source)
    if not match or not (values := matrix.get(match[1])):
        return None
    scheme = _SCHEME.match(values[0])
    start = scheme[0] if scheme else "/"
    if not all(value.startswith(start) for value in values):
        if scheme or any(value.startswith("/") or "://" in value for value in values):
            raise InputError(
                f"the values of {match[0]} start an input's source, so all must start with {start}"
            )
        return None
    if scheme and (match[0] != source or not scheme[1]):
        raise InputError(f"write the input's source as {match[0]} alone, or as an address that has it inside")
    return (start if scheme else "file://") + source


def _last_name(source: str, matrix: Mapping[str, Sequence[str]]) -> str:
    path = source.partition("://")[2]
    if matrix and re.fullmatch(r"\{\{[^{}]*\}\}", path):
        return ""
    if source.startswith("http"):
        from urllib.parse import unquote

        path = unquote(re.split(r"[?#]", path)[0].partition("/")[2])
    return path.rstrip("/").rpartition("/")[2]


def _data_of(address: str) -> bytes:
    """The content of an RFC 2397 address, which is how a flag or a binary file is given inline."""
    from urllib.parse import unquote_to_bytes

    header, comma, content = address.partition(",")
    if not comma:
        raise InputError("write inline data as data:,TEXT or data:;base64,CONTENT")
    data = unquote_to_bytes(_bytes_of(content))
    try:
        return (
            binascii.a2b_base64(b"".join(data.split()), strict_mode=True)
            if header.endswith(";base64")
            else data
        )
    except binascii.Error as error:
        raise InputError(f"an input's inline data is not base64 ({error})") from None
