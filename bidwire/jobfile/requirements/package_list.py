"""Follows a requirements.txt to the files that it names. The rest of each line is for uv to read."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from bidwire.jobfile.requirements.bundle import ARCHIVES, Bundle, joined, read_file, relative
from bidwire.jobfile.requirements.project import add_local
from bidwire.jobfile.values import inside
from bidwire_shared.errors import InputError
from bidwire_shared.model.units import quoted

_MAX_DEPTH = 50
_MAX_PATH_LINE = 8192
_OPTION = re.compile(r"(?:(-[rcef])|(--(?:requirement|constraint|editable|find-links))(?=[\s=]))[\s=]*+(.*)")
_NAMED = re.compile(r"[\w.-]++\s*+(?:\[[^\]]*+\])?\s*+@\s*+")
# Extras, a marker or hashes.
_AFTER_PATH = re.compile(r"\[[\w\s,.-]*+\]|;|\s--|#egg=")
_VARIABLE = re.compile(r"\$\{([A-Z0-9_]{1,200})\}")


def add_list(bundle: Bundle, path: Path, depth: int = 0) -> None:
    if path in bundle.written:
        return
    if depth > _MAX_DEPTH:
        raise InputError(f"files include each other more than {_MAX_DEPTH} deep: merge some")
    text, lines = read_file(path), list[str]()
    bundle.write(path, "")
    for number, line in _lines(text):
        # Each keeps its number, for uv's messages.
        lines += [""] * (number - 1 - len(lines))
        with inside(f"{path.name}, line {number}"):
            lines.append(_followed(bundle, path, line, depth) if len(line) <= _MAX_PATH_LINE else line)
        bundle.variables.update(dict.fromkeys(_VARIABLE.findall(lines[-1])))
    bundle.write(path, "\n".join(lines) + "\n")


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Without comments, and joined where they end in a backslash."""
    parts: list[str] = []
    for number, typed in enumerate([*text.split("\n"), ""], 1):
        # Spaces as they come from a web page.
        line = re.split(r"(?:^|\s)#", typed.replace("\xa0", " "), maxsplit=1)[0].strip()
        parts.append(line.removesuffix("\\").rstrip())
        if not line.endswith("\\"):
            if whole := " ".join(parts).strip():
                yield number - len(parts) + 1, whole
            parts = []


def _followed(bundle: Bundle, file: Path, line: str, depth: int) -> str:
    """The line as the node is to read it."""
    if not (found := _OPTION.fullmatch(line)):
        return line if line.startswith("-") else _package(bundle, line, editable=False)
    option, value = (found[1] or found[2]).lstrip("-")[0], found[3].strip("\"'")
    if not value:
        raise InputError(f"{quoted(line)} names nothing: give a path after it")
    if option == "e":
        return _package(bundle, value, editable=True)
    if not (typed := _path_in(value)):
        return line
    if option == "f":
        # One that is given in full may be a large store of wheels, which the nodes have too.
        if not os.path.isabs(typed) and (folder := _find(typed, file.parent, bundle.folder)).is_dir():
            bundle.copy_wheels(folder)
            return f"-f {relative(folder, bundle.folder)}"
        return line
    included = joined(file.parent, typed)
    add_list(bundle, included, depth + 1)
    return f"-{option} {relative(included, file.parent)}"


def _package(bundle: Bundle, line: str, editable: bool) -> str:
    """A repository's `-e` is dropped: `pip freeze` writes one, and uv takes none."""
    named = _NAMED.match(line)
    start = named.end() if named else 0
    after = _AFTER_PATH.search(line, start)
    end = after.start() if after else len(line)
    typed = _path_in(line[start:end].strip().strip("\"'"))
    is_path = named or editable or line.startswith((".", "~", "file:")) or "/" in typed
    if not typed or not (is_path or typed.endswith(ARCHIVES)):
        return line
    path = _find(typed, bundle.folder)
    if os.path.isabs(typed) and not path.exists():
        return line  # The nodes may have it.
    is_editable = add_local(bundle, path, editable)
    rest = re.sub(r"^#egg=[\w.-]+", "", line[end:]).replace(";", " ;", 1)
    return f"{'-e ' * is_editable}{line[:start]}{relative(path, bundle.folder)}{rest}"


def _path_in(address: str) -> str:
    """Empty for an address of something that is not a file here."""
    address = re.sub(r"^(file:///)?\$\{PROJECT_ROOT\}", ".", address)
    if address.startswith("file:"):
        return unquote(address.removeprefix("file:").removeprefix("//"))
    return "" if "://" in address or "${" in address else address.replace("\\", "/")


def _find(typed: str, *folders: Path) -> Path:
    """pip starts a path where it is run, which for requirements/dev.txt is mostly the folder above."""
    places = [joined(folder, typed) for folder in (*folders, Path.cwd())]
    return next((place for place in places if _is_package(place)), None) or next(
        filter(Path.exists, places), places[0]
    )


def _is_package(path: Path) -> bool:
    return path.is_file() or (path / "pyproject.toml").is_file() or (path / "setup.py").is_file()
