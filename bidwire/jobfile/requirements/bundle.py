"""What uv needs of the caller's files to build an environment. Paths are full, and the caller's."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from bidwire_shared.errors import InputError
from bidwire_shared.model.requirements import MAX_IMPORT_PATHS, MAX_VARIABLES, Requirements
from bidwire_shared.model.units import format_size, quoted

MAX_FILE_BYTES = 16 * 2**20
_MAX_FILES = 1000
ARCHIVES = (".whl", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")


@dataclass(slots=True)
class Bundle:
    """uv starts in `folder`. `written` has the files that are sent with other contents than they have here.

    `copied` are sent as they are: wheels, and the folders of packages that uv has to build.
    """

    kind: Literal["list", "project"]
    folder: Path
    file: str
    python: str = ""
    written: dict[Path, bytes] = field(default_factory=dict)
    copied: dict[Path, None] = field(default_factory=dict)
    import_paths: dict[Path, None] = field(default_factory=dict)
    # The editable projects that have been read, each with whether something depends on it.
    projects: dict[Path, bool] = field(default_factory=dict)
    variables: dict[str, None] = field(default_factory=dict)

    def write(self, path: Path, content: str | bytes) -> None:
        self.written[path] = content.encode() if isinstance(content, str) else content
        if len(self.written) > _MAX_FILES:
            raise InputError(f"the requirements take in more than {_MAX_FILES:,} files: merge some")

    def write_if_there(self, path: Path) -> None:
        if path.is_file():
            self.write(path, read_file(path))

    def copy_wheels(self, folder: Path) -> None:
        self.copied.update(dict.fromkeys(sorted(f for f in folder.iterdir() if f.name.endswith(ARCHIVES))))

    def requirements(self, path: str) -> Requirements:
        if len(self.import_paths) > MAX_IMPORT_PATHS or len(self.variables) > MAX_VARIABLES:
            raise InputError(
                f"the requirements may have {MAX_IMPORT_PATHS} editable folders and {MAX_VARIABLES} variables"
                " at most"
            )
        return Requirements(path, "", tuple(map(str, self.import_paths)), tuple(self.variables))


def read_file(path: Path) -> str:
    """PowerShell's `pip freeze >` writes UTF-16. In another encoding, only a comment can be misread."""
    try:
        # It is read twice, which a pipe does not allow.
        if path.exists() and not path.is_file():
            raise InputError(f"{quoted(str(path), 200)} is not a file: name one, such as requirements.txt")
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {quoted(str(path), 200)}: {cause}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{quoted(str(path), 200)} is above the limit of {format_size(MAX_FILE_BYTES)}")
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
    if "\0" in text:
        raise InputError(f"{quoted(str(path), 200)} is not text: save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def joined(folder: Path, typed: str) -> Path:
    return Path(os.path.normpath(folder / os.path.expanduser(typed)))


def relative(path: Path, folder: Path) -> str:
    return f"./{os.path.relpath(path, folder)}"
