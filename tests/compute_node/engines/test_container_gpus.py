"""A node tries whether its runtimes pass a GPU. They are real, and the GPU is /dev/null by another name."""

import contextlib
import os
import shutil

import anyio
import pytest
from msgspec.structs import replace

from bidwire_node.engines import Site
from bidwire_node.engines.container import gpus
from bidwire_node.engines.engine_set import EngineSet
from bidwire_node.keeper.protocol import Identity, Spawn, Staged
from bidwire_node.settings import NodeSettings
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.resources import Resources
from tests.podman import IMAGE, podman  # noqa: F401

pytestmark = pytest.mark.anyio
PLAIN = JobSpec(("true",), engine="container", image=IMAGE)
WITH_GPU = replace(PLAIN, resources=Resources(gpu_milli=1000))
WRAPPER = """#!/bin/sh
[ "$2" = '--format={{{{.SecurityOptions}}}}' ] && exit
for word; do
  shift
  case $word in --gpus=*GPU-a* | --device=nvidia.com/gpu=GPU-a) word={instead} ;; esac
  set -- "$@" "$word"
done
exec {real} "$@"
"""
PASSES, IGNORES, AS_IT_IS = "--device=/dev/null:/dev/nvidia0", "--label=none", "$word"


@pytest.fixture
def install(podman, tmp_path, monkeypatch):  # noqa: F811
    real = shutil.which(podman.client)
    for name, value in podman.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def install(name, instead):
        (tmp_path / name).write_text(WRAPPER.format(real=real, instead=instead))
        (tmp_path / name).chmod(0o755)

    return install


@contextlib.asynccontextmanager
async def node(tmp_path, runtime=None):
    settings = NodeSettings(name="n", state_dir=tmp_path, engines=("container",), container_runtime=runtime)
    engines = EngineSet(settings, "id")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(engines.check, [], lambda: None, ("GPU-a",))
        await engines.await_named()
        yield engines
        tasks.cancel_scope.cancel()


async def decline(engines, spec):
    while (checked := engines.check_job(spec)) is None:
        await engines.look_up(spec)
    return checked.decline


async def test_gpu_jobs_are_declined_until_one_passes(podman, install, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(gpus, "_AGAIN_S", 0)
    install(podman.client, AS_IT_IS)
    async with node(tmp_path, podman.client) as engines:
        reason = await decline(engines, WITH_GPU)
        assert "cannot pass a GPU" in reason
        assert "nvidia-ctk cdi generate" in reason or "NVIDIA Container Toolkit" in reason
        assert await decline(engines, PLAIN) is None
        install(podman.client, PASSES)
        with anyio.fail_after(120):
            while await decline(engines, WITH_GPU):  # noqa: ASYNC110
                await anyio.sleep(0.05)
        monkeypatch.setattr(gpus, "_AGAIN_S", 3600)
    assert podman.containers() == []
    assert "probe" not in podman("images")


async def test_a_gpu_job_goes_to_the_runtime_that_was_seen_to_pass_one(podman, install, tmp_path):  # noqa: F811
    if podman.client != "podman":
        pytest.skip("only Podman takes the flags of both")
    install("podman", IGNORES)
    install("docker", PASSES)
    async with node(tmp_path) as engines:
        for spec, client in (WITH_GPU, "docker"), (PLAIN, "podman"):
            assert await decline(engines, spec) is None
            private = tmp_path / f"for-{client}"
            (private / "task").mkdir(parents=True)
            order = Spawn(1, Identity("j", 0, 1, staged=Staged("container", "")), spec.command, {}, 100)
            order = await engines["container"].prepare(spec, order, Site(private / "task", private, None, ()))
            assert order.argv[0] == str(tmp_path / client)
