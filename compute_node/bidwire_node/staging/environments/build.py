"""Builds one environment: lays out its folders, has the builder run uv, and words a failure."""

import contextlib
import os
import pwd
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import anyio
import msgspec
from msgspec.structs import replace

from bidwire_node.keeper.sandbox.mounts import TEMP_FOLDERS
from bidwire_node.keeper.view import View
from bidwire_node.programs import running
from bidwire_node.staging.environments import builder
from bidwire_node.staging.environments.folders import make_for
from bidwire_node.staging.environments.relay import Relay
from bidwire_node.staging.environments.uv_settings import RelayedSettings, agents_settings, without_secrets
from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.files import safe_paths
from bidwire_shared.model.requirements import FILES_FOLDER, RECIPE_FILE, Recipe
from bidwire_shared.runtime.threads import in_thread
from bidwire_shared.text import printable

_OUTPUT_READ_BYTES = 256 * 1024
_HEAD, _TAIL = 350, 550
_FIRST_ERROR = re.compile(r"^(error: |\s*\u00d7 )", re.MULTILINE)
# uv looks upwards for settings and for a workspace, and must not find those of the agent's home.
_FENCE = {"uv.toml": "", "pyproject.toml": '[project]\nname = "bidwire-build"\nversion = "0"\n'}


class Site(NamedTuple):
    """`work` has the upload in `own/upload`. Without a `cache` or `pythons`, uv uses its user's own.

    `variables` are those of the job that its requirements refer to, and `secrets` the values to mask.
    """

    venv: Path
    work: Path
    cache: Path | None
    pythons: Path | None
    user: pwd.struct_passwd | None
    view: View | None
    login: dict[str, str]
    variables: dict[str, str]
    secrets: list[str]


async def build(site: Site) -> None:
    """Raises ClusterError with uv's own message. Cancelling stops uv."""
    relay, output = Relay(), site.work / "output"
    try:
        order = await in_thread(_order, site, relay)
        with output.open("wb") as file:
            options = {"stdin": subprocess.PIPE, "stdout": file, "stderr": file, "cwd": "/"}
            async with running(builder.COMMAND, True, **options) as child:
                assert child.stdin
                with contextlib.suppress(anyio.BrokenResourceError):
                    await child.stdin.send(msgspec.json.encode(order) + b"\n")
                code = await child.wait()
    finally:
        with anyio.CancelScope(shield=True):
            await in_thread(relay.close)
    if code:
        said = without_secrets(relay.in_real_names(_end_of(output)), order.steps[-1].env, site.secrets)
        said = said.replace(f"file://{order.cwd}", ".").replace(order.cwd, ".")
        raise ClusterError(_shortened(said) or f"uv ended with {code}", "build_failed")


def _order(site: Site, relay: Relay) -> builder.Order:
    import uv

    # All that the build may write, besides its environment and its caches.
    own = site.work / "own"
    recipe = _recipe(own / "upload")
    cwd = own / "upload" / FILES_FOLDER / recipe.folder
    for name, text in _FENCE.items():
        (own / name).write_text(text)
    (own / "tmp").mkdir()
    relayed = RelayedSettings(site.login, relay)
    env = relayed.write(own) if site.user or site.view else agents_settings(site.login)
    # The node's own come first: a job must not choose where a build with credentials sends them.
    env = site.variables | env | {"UV_PROJECT_ENVIRONMENT": str(site.venv), "TMPDIR": str(own / "tmp")}
    if site.pythons:
        env["UV_PYTHON_INSTALL_DIR"] = str(site.pythons)
    make_for(site.venv, site.user)
    view, scratch = site.view, site.work / "sandbox"
    if view:
        env["HOME"] = env["TMPDIR"]
        opened = (str(path) for path in (own, site.venv, site.cache, site.pythons) if path)
        wheels = [path for path in relayed.local if path != "/" and view.access(path) == "hidden"]
        view = replace(view, open=(*view.open, *opened), read_only=(*view.read_only, *wheels))
        for name in "root", *TEMP_FOLDERS.values():
            (scratch / name).mkdir(parents=True)
            (scratch / name).chmod(0o1777)
        scratch.chmod(0o700)
    for parent, folders, files in os.walk(own) if site.user else ():
        assert site.user
        for name in ".", *folders, *files:
            os.lchown(os.path.join(parent, name), site.user.pw_uid, site.user.pw_gid)
    user = site.user.pw_name if site.user else None
    steps = _steps(site, recipe, env)
    return builder.Order(uv.find_uv_bin(), steps, str(cwd), str(site.venv), user, view, str(scratch))


def _steps(site: Site, recipe: Recipe, env: dict[str, str]) -> list[builder.Step]:
    common = ["--color=never", "--no-progress", *([f"--cache-dir={site.cache}"] if site.cache else [])]
    create = ["venv", str(site.venv), "--no-project", "--allow-existing"]
    create += [f"--python={recipe.python}"] if recipe.python else []
    install = ["sync"] if recipe.kind == "project" else ["pip", "install", f"--requirements=./{recipe.file}"]
    # Through a hard link, a task that edits a file would change it for every other environment.
    install += [f"--python={site.venv}/bin/python", "--link-mode=copy", "--compile-bytecode"]
    # The agent's Python is the one that every node has.
    path = f"{os.path.dirname(os.path.realpath(sys.executable))}:{env['PATH']}"
    env = env | {"UV_NO_WRAP": "1"}
    return [builder.Step(create + common, env | {"PATH": path}), builder.Step(install + common, env)]


def _recipe(upload: Path) -> Recipe:
    try:
        # Its owner made the upload, and the agent must follow no link in it.
        with open(
            upload / RECIPE_FILE, "rb", opener=lambda *how: os.open(how[0], how[1] | os.O_NOFOLLOW)
        ) as file:
            recipe = msgspec.json.decode(file.read(2**16), type=Recipe)
        return replace(recipe, folder=safe_paths.plain_name(recipe.folder))
    except (OSError, msgspec.DecodeError, InputError):
        raise ClusterError(
            "the node cannot read the uploaded requirements: upgrade it", "build_failed"
        ) from None


def _end_of(output: Path) -> str:
    with output.open("rb") as file:
        file.seek(max(output.stat().st_size - _OUTPUT_READ_BYTES, 0))
        return file.read().decode(errors="replace")


def _shortened(said: str) -> str:
    """One line. uv names the package first, and a compiler's cause comes last."""
    if first := _FIRST_ERROR.search(said):
        said = said[first.end() :]
    said = printable(" ".join(re.sub(r"[│├╰─▶]", " ", said).split()))
    return said if len(said) <= _HEAD + _TAIL else f"{said[:_HEAD]} … {said[-_TAIL:]}"
