"""Prepares a past job to be submitted again: what it waited for, its uploads, and what is its owner's."""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from bidwire.client.channel import Channel
from bidwire.client.git_state import describe_git, git_state, local_folder
from bidwire.client.stored_code import check_stored, receive_uploads
from bidwire.client.uploads import upload
from bidwire.jobfile.fields import Settings
from bidwire.jobfile.rerun import Warn, changed_job, with_only
from bidwire.slurm.exported import with_given_names
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import Input, JobSpec, Origin
from bidwire_shared.model.units import quoted
from bidwire_shared.protocol import api
from bidwire_shared.protocol.views import JobStatus, JobSummary
from bidwire_shared.runtime.host_id import machine_id

OnTransfer = Callable[[int, int, str], None]


async def spec_to_rerun(
    channel: Channel,
    job: str,
    changes: Settings,
    tasks: api.TaskRanges,
    warn: Warn,
    on_transfer: OnTransfer | None,
) -> JobSpec:
    """Without `on_transfer`, it is only to look at: another owner's uploads are not copied."""
    status = await channel.ask(api.GetStatus(job, tasks, limit=0), JobStatus)
    old = await channel.ask(api.GetSpec(status.id), JobSpec)
    is_own = status.owner == channel.client_id
    if old.encrypted_secrets and not is_own:
        raise InputError(
            f"job {status.id} is a script with {status.owner}'s environment: submit the script yourself",
            "forbidden",
        )
    if tasks:
        old = with_only(old, [index for start, stop in tasks for index in range(start, stop)])
    changes = changes | {key: () for key in ("after", "after_any") if changes.get(key) == ("none",)}
    if old.cron and "cron" not in changes:
        warn(f"job {status.id} is a schedule, and this runs its job once: --cron makes another schedule")
    old = replace(
        old,
        cron="",
        start_at=old.start_at if not old.cron and (old.start_at or 0) > time.time() else None,
        after=() if "after" in changes else await _still_awaited(channel, old.after, True),
        after_any=() if "after_any" in changes else await _still_awaited(channel, old.after_any, False),
    )
    if not is_own:
        old = _in_callers_place(old, status, warn)
    new = changed_job(old, changes, warn)
    if new.encrypted_secrets:
        new = with_given_names(new)
    stored = [item for item in _uploads(new) if item in _uploads(old)]
    if not is_own:
        _check_what_is_private(old, new, status, changes, warn)
    await check_stored(channel, status.id, stored)
    if stored and on_transfer and not is_own:
        return await _with_own_copies(channel, status.id, new, stored, on_transfer)
    if is_own and not any(item.storage == "upload" for item in new.inputs):
        await _say_what_moved(old, new, status.id, warn)
    return new


async def _still_awaited(channel: Channel, jobs: tuple[str, ...], must_succeed: bool) -> tuple[str, ...]:
    """Those that have not ended. One that is gone has."""
    awaited = []
    for job in jobs:
        try:
            (found,) = await channel.ask(api.Wait([job]), list[JobSummary])
        except InputError as error:
            if error.code != "not_found":
                raise
            continue
        if found.ended_at is None:
            awaited.append(job)
        elif must_succeed and found.state != "succeeded":
            raise InputError(
                f"the job runs after job {job}, which did not succeed ({found.state}):"
                f" `bidwire retry {job}` first, or give --after with another job or none"
            )
    return tuple(awaited)


def _in_callers_place(old: JobSpec, status: JobStatus, warn: Warn) -> JobSpec:
    """Another's job must not write into their folder, nor find its programs by their PATH."""
    if not old.origin:
        return old
    if old.origin.folder:
        warn(
            f"job {status.id} ran in a folder of {status.owner}'s, which is not stored: this one starts here"
        )
    folder = old.origin.folder and os.getcwd()
    return replace(old, origin=Origin(machine_id(), folder, os.environ.get("PATH", "")))


def _check_what_is_private(
    old: JobSpec, new: JobSpec, status: JobStatus, changes: Settings, warn: Warn
) -> None:
    """Sharing a job shows no values, and another's code gets the caller's secrets only when they say so."""
    hidden = [name for name, value in old.env.items() if not value and name not in changes.get("env", ())]
    lacking = [f"--env {name}=VALUE" for name in hidden]
    lacking += [f"--secret {name}" for name in old.secrets if "secrets" not in changes]
    inline = (item for item in new.inputs if item.storage == "inline" and item in old.inputs)
    lacking += [f"--input {item.target}=SOURCE" for item in inline if not item.data]
    if lacking:
        raise InputError(
            f"job {status.id} has values that only {status.owner} may use: give your own with"
            f" {' '.join(lacking)}",
            "forbidden",
        )
    for item in new.inputs:
        if item.storage == "http" and item in old.inputs:
            warn(f"the address of the input {quoted(item.target)} lacks any password or query that it had")


def _uploads(spec: JobSpec) -> list[Input]:
    """Its requirements come last, as the upload that they are."""
    found = [item for item in spec.inputs if item.storage == "upload"]
    given = spec.requirements
    return [*found, Input(f"upload:{given.path}", "", sha256=given.sha256)] if given else found


async def _with_own_copies(
    channel: Channel, job: str, spec: JobSpec, stored: list[Input], on_transfer: OnTransfer
) -> JobSpec:
    """A stored upload serves only its owner's jobs."""
    with tempfile.TemporaryDirectory(prefix="bidwire-rerun-") as folder:
        apart = [replace(item, target=str(number)) for number, item in enumerate(stored)]
        await receive_uploads(channel, job, apart, Path(folder))
        local = tuple(Input(f"upload:{folder}/{item.target}") for item in apart)
        (sent,) = await upload(channel, [JobSpec(inputs=local)], on_transfer)
    copies = {
        item: replace(copy, source=item.source, target=item.target)
        for item, copy in zip(stored, sent.inputs, strict=True)
    }
    if spec.requirements and (copy := copies.get(_uploads(spec)[-1])):
        spec = replace(spec, requirements=replace(spec.requirements, sha256=copy.sha256))
    return replace(spec, inputs=tuple(copies.get(item, item) for item in spec.inputs))


async def _say_what_moved(old: JobSpec, new: JobSpec, job: str, warn: Warn) -> None:
    """A folder that was not uploaded is run as it is now."""
    if not (folder := local_folder(new)) or folder != local_folder(old):
        return
    where = f"job {job} ran in {quoted(folder, 200)} with no upload"
    if not new.workdir and not os.path.isdir(folder):
        warn(f"{where}, and that folder is gone")
    elif old.git and (now := await git_state(folder)) != old.git:
        state = describe_git(now) if now else "no commit"
        warn(f"{where}, so this runs what is there now: {state}. Then it was {describe_git(old.git)}")
