"""Lays out what uv needs of a job's requirements in one folder, and uploads that."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from bidwire.client.channel import Channel
from bidwire.client.ignore_rules import IgnoreRules
from bidwire.client.uploads import upload
from bidwire.jobfile.requirements.reading import read_bundle
from bidwire_shared.errors import InputError
from bidwire_shared.files.safe_paths import describe
from bidwire_shared.model.job import Input, JobSpec
from bidwire_shared.model.requirements import FILES_FOLDER, RECIPE_FILE, Recipe
from bidwire_shared.runtime.threads import in_thread

# What a build here leaves in a package's folder would give the environment another key.
_LEFT_OUT = (".gitignore", "__pycache__", ".egg-info", ".venv")


async def upload_requirements(
    channel: Channel, specs: list[JobSpec], on_transfer: Callable[[int, int, str], None], python: str = ""
) -> list[JobSpec]:
    """The jobs with their requirements' `sha256` set. They get the version `python`, unless they pin one."""
    hashes: dict[str, str] = {}

    async def sent(spec: JobSpec) -> JobSpec:
        if not (given := spec.requirements) or given.sha256:
            return spec
        if given.path not in hashes:
            try:
                with tempfile.TemporaryDirectory(prefix="bidwire-requirements-") as folder:
                    await in_thread(fill_folder, Path(folder), given.path, python)
                    [job] = await upload(channel, [JobSpec(inputs=(Input(f"upload:{folder}"),))], on_transfer)
            except OSError as error:
                raise InputError(f"cannot upload the requirements: {describe(error)}") from None
            hashes[given.path] = job.inputs[0].sha256
        return replace(spec, requirements=replace(given, sha256=hashes[given.path]))

    return [await sent(spec) for spec in specs]


def fill_folder(target: Path, requirements: str, python: str = "") -> None:
    """The files keep their places towards each other, which a lock relies on. Blocks."""
    bundle = read_bundle(Path(requirements))
    top = os.path.commonpath([bundle.folder, *(path.parent for path in (*bundle.written, *bundle.copied))])

    def place(path: Path) -> Path:
        (found := target / FILES_FOLDER / path.relative_to(top)).parent.mkdir(parents=True, exist_ok=True)
        return found

    for path in bundle.copied:
        if path.is_dir():
            _copy_package(path, place(path))
        else:
            shutil.copyfile(path, place(path))
    for path, content in bundle.written.items():
        place(path).write_bytes(content)
    if python and not bundle.python[:1].isalnum():  # A range starts with a sign.
        bundle.python = python
    recipe = Recipe(bundle.kind, os.path.relpath(bundle.folder, top), bundle.file, bundle.python)
    (target / RECIPE_FILE).write_bytes(msgspec.json.encode(recipe))


def _copy_package(package: Path, target: Path) -> None:
    rules = IgnoreRules(package)

    def left_out(folder: str, names: list[str]) -> list[str]:
        return [
            path.name
            for path in (Path(folder, name) for name in names)
            if path.name.endswith(_LEFT_OUT) or rules.ignores(str(path.relative_to(package)), path.is_dir())
        ]

    shutil.copytree(package, target, ignore=left_out, ignore_dangling_symlinks=True, dirs_exist_ok=True)
