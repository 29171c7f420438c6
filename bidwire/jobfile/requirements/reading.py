"""Tells the kinds of requirements apart, and gathers what each needs."""

import re
from pathlib import Path

from bidwire.jobfile.requirements.bundle import Bundle, read_file
from bidwire.jobfile.requirements.package_list import add_list
from bidwire.jobfile.requirements.project import PYPROJECT, add_main_project, add_pylock, add_script
from bidwire_shared.errors import InputError
from bidwire_shared.files.safe_paths import describe
from bidwire_shared.model.units import quoted

_SCRIPT_START = re.compile(r"^# /// script[ \t]*\n", re.MULTILINE)
_EXPORTS = {
    "environment.yml": "pip list --format=freeze",
    "environment.yaml": "pip list --format=freeze",
    "Pipfile": "pipenv requirements",
    "Pipfile.lock": "pipenv requirements",
    "poetry.lock": "poetry export",
}


def read_bundle(path: Path) -> Bundle:
    """Raises InputError."""
    try:
        return _read(path)
    except OSError as error:
        raise InputError(f"cannot read the requirements: {describe(error)}") from None


def _read(path: Path) -> Bundle:
    if path.name == "uv.lock":
        path = path.with_name(PYPROJECT)
    text, name = read_file(path), quoted(path.name)
    if command := _EXPORTS.get(path.name):
        raise InputError(f"uv does not read {name}: write a requirements.txt, as with `{command}`")
    if start := _SCRIPT_START.search(text):
        bundle = Bundle("project", path.parent, PYPROJECT)
        add_script(bundle, path, _script_block(name, text, start.end()))
        return bundle
    if path.suffix == ".py" or text.startswith("#!"):
        raise InputError(
            f"{name} has no `# /// script` block: add one with `uv add --script FILE PACKAGE`,"
            " or name a requirements.txt"
        )
    bundle = Bundle("project" if path.name == PYPROJECT else "list", path.parent, path.name)
    bundle.python = _pinned_python(path.parent)
    if path.name == PYPROJECT:
        add_main_project(bundle)
    elif re.fullmatch(r"pylock(\.[^.]+)?\.toml", path.name):
        add_pylock(bundle, path, text)
    elif path.suffix in (".toml", ".yml", ".yaml", ".json", ".ipynb", ".cfg"):
        raise InputError(f"{name} is not a requirements.txt, a {PYPROJECT} or a script: name one of those")
    else:
        add_list(bundle, path)
        bundle.write_if_there(path.with_name("uv.toml"))
    return bundle


def _script_block(name: str, text: str, start: int) -> str:
    """Its TOML, on the lines that it has in the script."""
    lines: list[str] = []
    for line in text[start:].split("\n"):
        if line.rstrip() == "# ///":
            return "\n" * text.count("\n", 0, start) + "\n".join(lines)
        if not line.startswith("#"):
            break
        lines.append(line[1:].removeprefix(" "))
    raise InputError(f"the `# /// script` block of {name} does not end: close it with a line `# ///`")


def _pinned_python(folder: Path) -> str:
    """pyenv also keeps the names of environments in that file, and those mean nothing on a node."""
    file = folder / ".python-version"
    pattern = r"^[ \t]*((?:cpython-|pypy[@-]?)?3(?:\.\d+){0,2}t?)[ \t]*$"
    found = re.search(pattern, read_file(file), re.MULTILINE) if file.is_file() else None
    return found[1] if found else ""
