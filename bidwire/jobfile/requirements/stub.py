"""Stands in for an editable project in the build, so that an edit of its code costs no build.

uv installs the project's name, version and commands from a wheel that has nothing else.
"""

import io
import re
import zipfile
from pathlib import Path
from typing import Annotated

import msgspec

from bidwire.jobfile.requirements.bundle import Bundle

_BACKEND = """\
import shutil


def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    shutil.copy({wheel!r}, wheel_directory)
    return {wheel!r}


build_editable = build_wheel
"""


class Metadata(msgspec.Struct, rename="kebab"):
    """The part of [project] that the environment depends on."""

    name: Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,127}\Z")]
    version: Annotated[str, msgspec.Meta(pattern=r"\A[\w.!+-]{1,64}\Z")] = "0"
    requires_python: str | msgspec.UnsetType = msgspec.UNSET
    dependencies: list[str] = []
    optional_dependencies: dict[str, list[str]] = {}
    scripts: dict[str, str] = {}
    gui_scripts: dict[str, str] = {}
    entry_points: dict[str, dict[str, str]] = {}


def add_stub_backend(bundle: Bundle, folder: Path, metadata: Metadata) -> dict[str, object]:
    """Returns the project's [build-system]."""
    stem = f"{re.sub(r'[-_.]+', '_', metadata.name).lower()}-{metadata.version.replace('-', '_')}"
    groups = metadata.entry_points | {
        "console_scripts": metadata.scripts,
        "gui_scripts": metadata.gui_scripts,
    }
    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: {metadata.name}\nVersion: {metadata.version}\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": "".join(
            f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in points.items())
            for group, points in groups.items()
        ),
    }
    files["RECORD"] = "".join(f"{stem}.dist-info/{name},,\n" for name in (*files, "RECORD"))
    content, wheel = io.BytesIO(), f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(content, "w") as archive:
        for name, text in files.items():
            # With no date, so that its hash stays the same.
            archive.writestr(zipfile.ZipInfo(f"{stem}.dist-info/{name}"), text)
    bundle.write(folder / wheel, content.getvalue())
    bundle.write(folder / "stub_backend.py", _BACKEND.format(wheel=wheel))
    return {"requires": [], "build-backend": "stub_backend", "backend-path": ["."]}
