"""Gathers a project's dependencies, its lock and the local packages that it names, but not its code."""

import glob
import os
import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from bidwire.jobfile.requirements.bundle import Bundle, joined, read_file, relative
from bidwire.jobfile.requirements.setuptools_files import metadata_of, source_folders, with_dynamic_read
from bidwire.jobfile.requirements.stub import Metadata, add_stub_backend
from bidwire.jobfile.values import inside
from bidwire_shared.errors import InputError
from bidwire_shared.files.text_file import parse_toml
from bidwire_shared.files.toml_text import toml_text
from bidwire_shared.model.units import quoted

PYPROJECT = "pyproject.toml"
_MAX_LEVELS = 32
_Table = TypeVar("_Table")


class _Workspace(msgspec.Struct):
    members: list[str] = []
    exclude: list[str] = []


class _Uv(msgspec.Struct, rename="kebab"):
    """The parts of [tool.uv] that name files."""

    package: bool | None = None
    workspace: _Workspace | None = None
    sources: dict[str, dict[str, Any] | list[dict[str, Any]]] = {}
    find_links: list[str] = []
    index: list[dict[str, Any]] = []


class _Tool(msgspec.Struct):
    uv: dict[str, Any] = {}
    setuptools: dict[str, Any] = {}
    poetry: dict[str, Any] = {}


class _Pyproject(msgspec.Struct, rename="kebab"):
    project: dict[str, Any] | None = None
    build_system: dict[str, Any] | None = None
    dependency_groups: dict[str, Any] | None = None
    tool: _Tool = msgspec.field(default_factory=_Tool)


class _Source(msgspec.Struct, frozen=True):
    path: str = ""
    editable: bool = False


class _Locked(msgspec.Struct):
    directory: _Source = _Source()
    archive: _Source = _Source()
    sdist: _Source = _Source()
    wheels: list[_Source] = []


class _Pylock(msgspec.Struct, rename="kebab"):
    requires_python: str = ""
    packages: list[_Locked] = []


def add_main_project(bundle: Bundle) -> None:
    root = _workspace_root(bundle.folder)
    for folder in bundle.folder, root:
        _add_project(bundle, folder, is_dependency=False)
    for name in "uv.lock", "uv.toml":
        bundle.write_if_there(root / name)


def add_pylock(bundle: Bundle, path: Path, text: str) -> None:
    """A lock in the form of PEP 751."""
    bundle.write(path, text)
    with inside(path.name):
        lock = _converted(parse_toml(text, _MAX_LEVELS), _Pylock)
        bundle.python = bundle.python or lock.requires_python
        for package in lock.packages:
            for source in package.directory, package.archive, package.sdist, *package.wheels:
                if source.path and not os.path.isabs(source.path):
                    add_local(bundle, joined(path.parent, source.path), source.editable)


def add_script(bundle: Bundle, path: Path, block: str) -> None:
    """As a project that is no package. uv keeps to the versions in the script's lock."""
    with inside(path.name):
        document = parse_toml(block, _MAX_LEVELS)
        uv = _converted(document, _Pyproject).tool.uv
        metadata = _converted(document | {"name": "script"}, Metadata)
        _follow_paths(bundle, path.parent, uv)
    if bundle.folder / PYPROJECT in bundle.written:
        # The script depends on the project beside it, whose place it cannot take.
        bundle.folder = path.with_name(f"{path.name}.d")
        _follow_paths(bundle, path.parent, uv, bundle.folder)
    project = {"project": msgspec.to_builtins(metadata), "tool": {"uv": uv}}
    bundle.write(bundle.folder / PYPROJECT, toml_text(project))
    bundle.python = metadata.requires_python or ""
    if (lock := path.with_name(f"{path.name}.lock")).is_file():
        bundle.write(bundle.folder / "uv.lock", read_file(lock))


def add_local(bundle: Bundle, path: Path, editable: bool) -> bool:
    """A wheel or a package's folder. Returns whether it is editable, as the job's own project always is."""
    if path.is_file():
        bundle.copied[path] = None
        return False
    if not ((path / PYPROJECT).is_file() or (path / "setup.py").is_file()):
        problem = f"has no {PYPROJECT} or setup.py" if path.is_dir() else "does not exist"
        raise InputError(f"the package {quoted(str(path), 200)} {problem}: check the path")
    if editable or bundle.folder.is_relative_to(path):
        _add_project(bundle, path, is_dependency=True)
        _add_project(bundle, _workspace_root(path), is_dependency=False)
        return True
    bundle.copied[path] = None
    return False


def _add_project(bundle: Bundle, folder: Path, is_dependency: bool) -> None:
    # A member of a workspace may turn out to be a dependency.
    if (known := bundle.projects.get(folder)) is not None and known >= is_dependency:
        return
    bundle.projects[folder], file = is_dependency, folder / PYPROJECT
    found, written = _read(file), dict[str, Any]()
    with inside(os.path.relpath(file if file.exists() else folder / "setup.py", bundle.folder)):
        uv = _converted(found.tool.uv, _Uv)
        if (metadata := _metadata(folder, found, uv)) is not None:
            written["project"] = msgspec.to_builtins(metadata)
            bundle.python = bundle.python or metadata.requires_python or ""
            if is_dependency or uv.package or found.build_system is not None:
                written["build-system"] = add_stub_backend(bundle, folder, metadata)
            bundle.import_paths.update(dict.fromkeys(source_folders(folder, found.tool.setuptools)))
        _follow_paths(bundle, folder, found.tool.uv)
    if found.dependency_groups is not None:
        written["dependency-groups"] = found.dependency_groups
    if bundle.projects[folder] == is_dependency:
        bundle.write(file, toml_text(written | {"tool": {"uv": found.tool.uv}}))
    for member in _members(folder, uv):
        _add_project(bundle, member, is_dependency=False)


def _metadata(folder: Path, found: _Pyproject, uv: _Uv) -> Metadata | None:
    project = found.project
    if found.tool.poetry.get("dependencies") and "dependencies" not in (project or {}):
        raise InputError("uv does not read Poetry's own table: write a requirements.txt with `poetry export`")
    if project is not None:
        return _converted(with_dynamic_read(folder, project, found.tool.setuptools), Metadata)
    if (folder / "setup.py").is_file() or (folder / "setup.cfg").is_file():
        return _converted(metadata_of(folder), Metadata)
    if uv.workspace or found.dependency_groups:
        return None
    raise InputError("it has no [project] table: add one with its dependencies, or name a requirements.txt")


def _follow_paths(bundle: Bundle, folder: Path, table: dict[str, Any], seen_from: Path | None = None) -> None:
    """Changes the paths in [tool.uv] to what they are on the node."""
    uv = _converted(table, _Uv)
    for name in uv.sources:
        for source in given if isinstance(given := table["sources"][name], list) else [given]:
            if isinstance(typed := source.get("path"), str):
                path = joined(folder, typed)
                if path.exists() or not os.path.isabs(typed):
                    add_local(bundle, path, bool(source.get("editable")) or source.get("package") is False)
                    source["path"] = relative(path, seen_from or folder)
    flat = [str(index.get("url")) for index in uv.index if index.get("format") == "flat"]
    for typed in *uv.find_links, *flat:
        if not os.path.isabs(typed) and (path := joined(folder, typed)).is_dir():
            bundle.copy_wheels(path)


def _workspace_root(folder: Path) -> Path:
    """As uv finds it: the nearest project above, if that counts this one among its members."""
    above = next((parent for parent in folder.parents if (parent / PYPROJECT).is_file()), None)
    if not above:
        return folder
    with inside(str(above / PYPROJECT)):
        uv = _converted(_read(above / PYPROJECT).tool.uv, _Uv)
    return above if folder in _members(above, uv) else folder


def _members(folder: Path, uv: _Uv) -> list[Path]:
    def matches(patterns: list[str]) -> set[Path]:
        return {joined(folder, name) for pattern in patterns for name in glob.glob(pattern, root_dir=folder)}

    found = matches(uv.workspace.members) - matches(uv.workspace.exclude) if uv.workspace else set()
    return sorted(member for member in found if (member / PYPROJECT).is_file())


def _read(file: Path) -> _Pyproject:
    text = read_file(file) if file.exists() else ""
    with inside(file.name):
        return _converted(parse_toml(text, _MAX_LEVELS), _Pyproject)


def _converted(table: dict[str, Any], kind: type[_Table]) -> _Table:
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        problem = re.sub(r"Expected `str` matching regex .* - at", "Not a valid value at", str(error))
        raise InputError(f"{problem.replace('`$.', '`')}: correct that entry") from None
