"""Asks the cluster what the job of a Slurm script depends on, and completes the job with that."""

import asyncio
import contextlib
import glob
from collections.abc import AsyncIterator

from msgspec.structs import replace

from bidwire.client.job_queries import JobQueries
from bidwire.client.slurm_numbers import find_job
from bidwire.home.folder import home, private_folder
from bidwire.slurm.dependencies import INSTEAD, Dependencies, conditions
from bidwire.slurm.exported import as_secret
from bidwire.slurm.needs import Cluster
from bidwire.slurm.runtime import layout
from bidwire.slurm.runtime.arguments import Option
from bidwire.slurm.script_job import ScriptJob, as_input_errors
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import ENDED_STATES, JobSpec
from bidwire_shared.protocol import api
from bidwire_shared.protocol.node_views import NodeView, PoolView
from bidwire_shared.runtime.locks import try_lock

_RETRY_S = 0.02


async def cluster_of(client: JobQueries) -> Cluster:
    nodes = await client._channel.ask(api.ListNodes(), list[NodeView])
    pools = await client._channel.ask(api.ListPools(), list[PoolView])
    return Cluster([node for node in nodes if node.state != "lost"], [pool.name for pool in pools], True)


@contextlib.asynccontextmanager
async def in_turn(what: str) -> AsyncIterator[None]:
    """One at a time, of all who submit from this home."""
    path = private_folder(home() / "slurm") / f"{what}.lock"
    while True:
        with open(path, "a") as lock:
            if try_lock(lock.fileno()):
                yield
                return
        await asyncio.sleep(_RETRY_S)


def is_singleton(script: ScriptJob | JobSpec) -> bool:
    option = None if isinstance(script, JobSpec) else script.options.get("dependency")
    with as_input_errors():
        return option is not None and any(each.kind == "singleton" for each in conditions(option))


async def script_spec(client: JobQueries, script: ScriptJob) -> JobSpec:
    """Its uploads are not sent yet, and it lacks the runtime."""
    with as_input_errors():
        option = script.options.get("dependency")
        after = await _dependencies(client, option, script.name) if option else None
    spec = script.spec(await cluster_of(client), after)
    if not (env := script.environment()):
        return spec
    encrypted = await client._channel.ask(api.EncryptSecret(layout.ENVIRONMENT, as_secret(env)), bytes)
    return replace(
        spec, secrets=(*spec.secrets, layout.ENVIRONMENT), encrypted_secrets={layout.ENVIRONMENT: encrypted}
    )


async def _dependencies(client: JobQueries, option: Option, name: str) -> Dependencies:
    after: list[str] = []
    after_any: list[str] = []
    is_widened = False
    for kind, text in conditions(option):
        if kind == "singleton":
            same = await client.jobs(
                states=("queued", "running"), name=glob.escape(name), owner=client._channel.client_id
            )
            after_any += (job.id for job in same)
            continue
        try:
            job, tasks = await find_job(client, text.removesuffix("_*"))
        except InputError as error:
            raise option.refusal(error.message) from None
        if kind not in INSTEAD:
            (after_any if kind == "afterany" else after).append(job.id)
            is_widened |= kind == "aftercorr" or tasks is not None
        elif job.counts["queued"] if kind == "after" else job.state not in ENDED_STATES - {"succeeded"}:
            raise option.refusal(INSTEAD[kind])
    return Dependencies(tuple(after), tuple(after_any), is_widened)
