"""Finds a runtime that can pass a GPU to a container, by having it do so."""

import os
import re
import tarfile
import tempfile
from collections.abc import Awaitable, Callable

import anyio

from bidwire_node.engines.container.runtime import Runtime
from bidwire_node.programs import ask
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.runtime.threads import in_thread
from bidwire_shared.wire import clip

_AGAIN_S = 60.0
_LDCONFIG = ("/sbin/ldconfig", "/sbin/ldconfig.real")
# A card's own device file, WSL's, or a Jetson's.
_FIND_DEVICE = """for file in /dev/nvidia[0-9]* /dev/dxg /dev/nvgpu /dev/nvhost-gpu; do
  [ -e "$file" ] && exit 0
done
echo "the container started, but had no GPU" >&2; exit 1"""
_PODMAN_FIX = (
    "run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml` there, or use Docker if Podman is too old"
    " to read that file"
)
_DOCKER_FIX = "install the NVIDIA Container Toolkit there, and restart Docker"


class GpuRuntime:
    """`found` is the runtime, or why there is none. It is None until the first probe has ended."""

    def __init__(self) -> None:
        self.found: Runtime | str | None = None
        self.probed = anyio.Event()
        self._doubted = anyio.Event()

    def doubt(self) -> None:
        """Have it probed again. A node where nobody wants a GPU container starts none for nothing."""
        self._doubted.set()

    async def watch(
        self, devices: tuple[str, ...], find: Callable[[], Awaitable[list[Runtime] | str]]
    ) -> None:
        while True:
            runtimes = await find()
            found = runtimes if isinstance(runtimes, str) else await _first_able(runtimes, devices)
            if isinstance(found, str) and found != self.found:
                log.warning("containers cannot have a GPU here", reason=found)
            self.found, self._doubted = found, anyio.Event()
            self.probed.set()
            await anyio.sleep(_AGAIN_S)
            await self._doubted.wait()


async def _first_able(runtimes: list[Runtime], devices: tuple[str, ...]) -> Runtime | str:
    troubles = []
    for runtime in runtimes:
        if not (complaint := await _probe(runtime, devices)):
            return runtime
        name, fix = ("Podman", _PODMAN_FIX) if runtime.is_podman else ("Docker", _DOCKER_FIX)
        # The cause is at the end of a long chain of wrapped errors.
        troubles.append(f"the node's {name} cannot pass a GPU to a container: {fix} ({complaint[-150:]})")
    return clip("; ".join(troubles))


async def _probe(runtime: Runtime, devices: tuple[str, ...]) -> str:
    """The complaint, if any. The image is made of the node's own shell, so that nothing is pulled."""
    image = f"localhost/bidwire-gpu-probe:{runtime.node}"
    libraries = re.findall(r"/\S+", (await ask(("ldd", "/bin/sh"))).stdout)
    try:
        with tempfile.TemporaryDirectory(prefix="bidwire-") as folder:
            archive = os.path.join(folder, "image.tar")
            await in_thread(_pack, archive, ["/bin/sh", *libraries, *_LDCONFIG])
            if complaint := (await runtime.import_image(archive, image)).complaint:
                return complaint
    except OSError as error:
        return f"cannot make an image to try it with: {error.strerror}"
    try:
        # A second card, so that one that has failed does not speak for the runtime.
        for device in dict.fromkeys([devices[0], devices[-1]]):
            if not (complaint := (await runtime.probe(image, _FIND_DEVICE, (device,))).complaint):
                break
        return complaint
    finally:
        with anyio.CancelScope(shield=True):
            await runtime.remove_image(image)


def _pack(archive: str, files: list[str]) -> None:
    with tarfile.open(archive, "w", dereference=True) as tar:
        for path in filter(os.path.exists, dict.fromkeys(files)):
            tar.add(path)
        # NVIDIA's hooks put the driver's files there, and run ldconfig.
        for folder in "etc/ld.so.conf.d", "usr/bin", "usr/lib", "usr/lib64", "tmp", "var/cache/ldconfig":
            entry = tarfile.TarInfo(folder)
            entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            tar.addfile(entry)
