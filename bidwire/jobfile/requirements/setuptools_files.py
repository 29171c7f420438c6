"""Reads what setuptools would make of a project, without running any of its code."""

import ast
import configparser
import contextlib
import re
from pathlib import Path
from typing import Any

from bidwire.jobfile.requirements.bundle import joined, read_file
from bidwire_shared.errors import InputError

_COMPUTED = (
    "only running the project's code would tell its dependencies: list them under [project] in"
    " pyproject.toml, or in a requirements.txt that leaves the project out"
)


def with_dynamic_read(folder: Path, project: dict[str, Any], setuptools: dict[str, Any]) -> dict[str, Any]:
    """[project], with the dependencies that it leaves to a file."""
    project, dynamic = dict(project), project.get("dynamic", ())
    try:
        files = setuptools.get("dynamic", {})
        if "dependencies" in dynamic:
            project["dependencies"] = _listed_in(folder, files["dependencies"]["file"])
        if "optional-dependencies" in dynamic:
            extras = files.get("optional-dependencies", {}).items()
            project["optional-dependencies"] = {name: _listed_in(folder, its["file"]) for name, its in extras}
    except (KeyError, TypeError, AttributeError):
        if not (folder / "setup.py").is_file():
            raise InputError(_COMPUTED) from None
        return metadata_of(folder) | project
    return project


def source_folders(folder: Path, setuptools: dict[str, Any]) -> list[Path]:
    """Where its packages may be. A `src` with an __init__.py is a package itself."""
    named = []
    with contextlib.suppress(KeyError, TypeError):
        named.append(setuptools["package-dir"][""])
    with contextlib.suppress(KeyError, TypeError):
        named += setuptools["packages"]["find"]["where"]
    if (folder / "src").is_dir() and not (folder / "src/__init__.py").exists():
        named.append("src")
    return [joined(folder, str(name)) for name in (*named, ".")]


def metadata_of(folder: Path) -> dict[str, Any]:
    """As a [project] table, from setup.cfg and from the plain values that setup.py gives to `setup`."""
    given = _from_cfg(folder) | _from_script(folder)
    if (needs := given.get("install_requires", [])) is None:
        # Nearly every setup.py that works them out reads this file.
        if not (folder / "requirements.txt").is_file():
            raise InputError(_COMPUTED)
        needs = read_file(folder / "requirements.txt")
    extras, points = (found if isinstance(found := given.get(key), dict) else {} for key in _TABLES)
    groups = {
        group: {name.strip(): to.strip() for name, _, to in (line.partition("=") for line in _items(lines))}
        for group, lines in points.items()
    }
    version = str(given.get("version"))
    project = {
        "name": re.sub(r"[^A-Za-z0-9]+", "-", str(given.get("name") or folder.name)).strip("-") or "project",
        "version": version if re.fullmatch(r"\d+(\.\d+)*", version) else "0",
        "dependencies": _items(needs),
        "optional-dependencies": {name: _items(its) for name, its in extras.items() if ":" not in str(name)},
        "scripts": groups.pop("console_scripts", {}),
        "gui-scripts": groups.pop("gui_scripts", {}),
        "entry-points": groups,
    }
    return project | ({"requires-python": python} if (python := given.get("python_requires")) else {})


_TABLES = ("extras_require", "entry_points")


def _from_cfg(folder: Path) -> dict[str, Any]:
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read_string(read_file(file) if (file := folder / "setup.cfg").is_file() else "", "setup.cfg")
    except configparser.Error as error:
        raise InputError(" ".join(str(error).split())) from None
    sections = {name: dict(section) for name, section in parser.items()}
    given: dict[str, Any] = sections.get("metadata", {}) | sections.get("options", {})
    if (needs := given.get("install_requires", "")).startswith("file:"):
        given["install_requires"] = _listed_in(folder, [name.strip() for name in needs[5:].split(",")])
    return given | {key: sections.get(f"options.{key}") for key in _TABLES}


def _from_script(folder: Path) -> dict[str, Any]:
    """None stands for a value that is worked out."""
    try:
        tree = ast.parse(read_file(file) if (file := folder / "setup.py").is_file() else "")
    except SyntaxError as error:
        raise InputError(f"line {error.lineno}: {error.msg}") from None
    nodes = list(ast.walk(tree))
    names = [node.id for node in nodes if isinstance(node, ast.Name)]
    constants = {
        target.id: node.value
        for node in nodes
        if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name)
    }
    given: dict[str, Any] = {}
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if getattr(call.func, "id", getattr(call.func, "attr", "")) == "setup":
            for keyword in call.keywords:
                value, key = keyword.value, keyword.arg or "install_requires"
                # A name that comes up anywhere else may be added to.
                if isinstance(value, ast.Name) and names.count(value.id) == 2:
                    value = constants.get(value.id, value)
                given.setdefault(key, None)
                with contextlib.suppress(ValueError, TypeError):
                    if keyword.arg:
                        given[key] = ast.literal_eval(value)
    return given


def _listed_in(folder: Path, files: str | list[str]) -> list[str]:
    names = [files] if isinstance(files, str) else files
    return [item for name in names for item in _items(read_file(joined(folder, name)))]


def _items(value: object) -> list[str]:
    """Without the comments and options of a requirements.txt."""
    lines = value if isinstance(value, list | tuple) else str(value).split("\n")
    items = (re.split(r"(?:^|\s)#", str(line), maxsplit=1)[0].strip() for line in lines)
    return [item for item in items if item and not item.startswith(("-", "."))]
