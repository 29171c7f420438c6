"""A job's Python packages: what the job says of them, and what its upload tells the node."""

from typing import Annotated, Literal

from msgspec import Meta

from bidwire_shared.wire import Name, Wire

# In the upload: the `Recipe`, as JSON, and the folder with the files that uv reads.
RECIPE_FILE = "recipe-1.json"
FILES_FOLDER = "files"
# How the error of an attempt begins whose environment could not be built.
BUILD_FAILED = "cannot build the environment"
# A job's timeout bounds the build too, but a short one must leave time to fetch CUDA, or to compile.
LEAST_BUILDING_S = 3 * 3600.0
MAX_IMPORT_PATHS = 256
MAX_VARIABLES = 64


class Requirements(Wire):
    """`path` is the file on the caller's machine. The client sets `sha256` once it has uploaded what uv needs
    of it, which is none of the project's code. That code is in the caller's `import_paths`.

    `variables` are those that the file refers to, as ${NAME}.
    """

    path: str
    sha256: Annotated[str, Meta(pattern=r"\A([0-9a-f]{64})?\Z")] = ""
    import_paths: Annotated[tuple[str, ...], Meta(max_length=MAX_IMPORT_PATHS)] = ()
    variables: Annotated[tuple[Name, ...], Meta(max_length=MAX_VARIABLES)] = ()


class Recipe(Wire):
    """uv starts in `folder`, below `FILES_FOLDER`. It installs the `list` in `file`, or syncs the `project`.

    `python` is a version or a range of them, and empty for any.
    """

    kind: Literal["list", "project"]
    folder: str
    file: str
    python: str = ""
