"""A node's container images: whether it has one, fetching it, and what is in it."""

import asyncio
import re
import time
import weakref
from collections import OrderedDict
from typing import Any, NamedTuple, TypeVar

import anyio
import msgspec

from bidwire_node.check_result import ACCEPTED, CheckResult
from bidwire_node.engines.container.runtime import Runtime
from bidwire_node.keeper.protocol import CANNOT_RUN, NOT_FOUND, StartError
from bidwire_shared.model.units import quoted
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.wire import clip

PULL_SURCHARGE = 100.0
_IMAGE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:/@-]*")
_LOOK_UP_S = 1.5
_PRESENT_S, _ABSENT_S = 60.0, 5.0
_MAX_IMAGES = 256
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# No line of either file is a lone colon.
_PRINT_ACCOUNTS = r"""for file in passwd group; do
  [ -r /etc/$file ] && while IFS= read -r line || [ "$line" ]; do printf '%s\n' "$line"; done </etc/$file
  echo :
done"""

T = TypeVar("T")


class _Config(msgspec.Struct, rename="pascal"):
    env: list[str] | None = None
    entrypoint: tuple[str, ...] | None = None
    cmd: tuple[str, ...] | None = None
    user: str = ""


class _Inspection(msgspec.Struct, rename="pascal"):
    id: str
    config: _Config | None = None


class Contents(NamedTuple):
    """`passwd` and `group` are the lines of those files, which only a shell can tell."""

    has_shell: bool = False
    passwd: tuple[str, ...] = ()
    group: tuple[str, ...] = ()


class Image(NamedTuple):
    """No runtime can take the `id` for anything else."""

    id: str
    env: dict[str, str]
    entrypoint: tuple[str, ...]
    command: tuple[str, ...]
    user: str
    contents: Contents

    @property
    def implied_env(self) -> dict[str, str]:
        """What the runtime sets where the image does not."""
        user = self.user.partition(":")[0] or "0"
        entries = (line.split(":") for line in self.contents.passwd)
        homes = (entry[5] for entry in entries if entry[5:] and user in (entry[0], entry[2]))
        return {"PATH": _DEFAULT_PATH, "HOME": next(homes, "/")}


class Images:
    def __init__(self) -> None:
        self._checks: OrderedDict[tuple[Runtime, str], tuple[float, CheckResult]] = OrderedDict()
        self._contents: OrderedDict[str, Contents] = OrderedDict()
        self._locks: weakref.WeakValueDictionary[tuple[str, str], asyncio.Lock] = (
            weakref.WeakValueDictionary()
        )

    def check_job(self, runtime: Runtime, name: str) -> CheckResult | None:
        until, checked = self._checks.get((runtime, name), (0.0, None))
        return checked if time.monotonic() < until else None

    async def look_up(self, runtime: Runtime, name: str) -> None:
        async with self._locks.setdefault(("look up", name), asyncio.Lock()):
            if self.check_job(runtime, name):
                return
            # An auction does not wait for a slow runtime, which is then priced as if it had to pull.
            checked = CheckResult(surcharge=PULL_SURCHARGE)
            with anyio.move_on_after(_LOOK_UP_S):
                if not (await runtime.inspect_image(name)).complaint:
                    checked = ACCEPTED
                elif complaint := (await runtime.names()).complaint:
                    checked = CheckResult(clip(f"the node's container runtime has failed: {complaint}"))
            self._note(runtime, name, checked)

    def _note(self, runtime: Runtime, name: str, checked: CheckResult) -> None:
        kept_s = _PRESENT_S if checked is ACCEPTED else _ABSENT_S
        self._checks[runtime, name] = (time.monotonic() + kept_s, checked)
        _keep_newest(self._checks, (runtime, name))

    async def have(self, runtime: Runtime, name: str) -> Image:
        """Pulls it if need be. Raises StartError."""
        if not _IMAGE.fullmatch(name):
            raise StartError(NOT_FOUND, f"{quoted(name, 200)} is not the name of an image")
        found = await runtime.inspect_image(name)
        if found.complaint:
            async with self._locks.setdefault(("pull", name), asyncio.Lock()):
                if (found := await runtime.inspect_image(name)).complaint:
                    pulled = await runtime.pull(name)
                    found = pulled if pulled.complaint else await runtime.inspect_image(name)
        if found.complaint:
            raise StartError(
                NOT_FOUND,
                f"the node lacks the image {quoted(name, 200)}, and cannot pull it: {found.complaint}",
            )
        self._note(runtime, name, ACCEPTED)
        inspection = msgspec.json.decode(found.stdout, type=list[_Inspection])[0]
        config = inspection.config or _Config()
        env = {name: value for name, _, value in (line.partition("=") for line in config.env or ())}
        contents = await self._look_inside(runtime, inspection.id)
        return Image(inspection.id, env, config.entrypoint or (), config.cmd or (), config.user, contents)

    async def _look_inside(self, runtime: Runtime, image_id: str) -> Contents:
        async with self._locks.setdefault(("look inside", image_id), asyncio.Lock()):
            if image_id not in self._contents:
                answer = await runtime.probe(image_id, _PRINT_ACCOUNTS)
                if answer.exit_code == 0:
                    passwd, group, *_ = (*f"\n{answer.stdout}".split("\n:"), "")
                    self._contents[image_id] = Contents(True, _lines(passwd), _lines(group))
                elif answer.exit_code in (CANNOT_RUN, NOT_FOUND) and "/bin/sh" in answer.complaint:
                    self._contents[image_id] = Contents()
                else:
                    # The task's own container may still work, and else fails with the runtime's words.
                    log.warning("cannot run an image's shell", image=image_id, error=answer.complaint)
                    return Contents()
            _keep_newest(self._contents, image_id)
            return self._contents[image_id]


def _lines(text: str) -> tuple[str, ...]:
    return tuple(filter(None, text.split("\n")))


def _keep_newest(cache: OrderedDict[T, Any], used: T) -> None:
    cache.move_to_end(used)
    if len(cache) > _MAX_IMAGES:
        cache.popitem(last=False)
