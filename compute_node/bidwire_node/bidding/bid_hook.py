"""Runs the owner's bid hook for one job, and reads its answer."""

import contextlib
from typing import Annotated

import anyio
import msgspec
from anyio.abc import ByteReceiveStream, ByteSendStream
from msgspec.structs import asdict

from bidwire_node.check_result import CheckResult
from bidwire_node.programs import running
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.units import format_duration, format_size
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.text import printable
from bidwire_shared.wire import MALFORMED, clip

TIMEOUT_S = 2.0
MAX_OUTPUT_BYTES = 64 * 1024
MAX_SURCHARGE = 1e9


class _Answer(msgspec.Struct, forbid_unknown_fields=True):
    """A misspelt `decline` must not pass for consent."""

    decline: str | None = None
    surcharge: Annotated[float, msgspec.Meta(ge=0, le=MAX_SURCHARGE)] = 0.0


class _Failure(Exception):
    """Completes the sentence "the node's bid hook …"."""


async def run_hook(command: str, job: str, spec: JobSpec) -> CheckResult:
    """Whatever goes wrong with the hook declines."""
    stderr = bytearray()
    try:
        return _parse_answer(await _output(command, _job_json(job, spec), stderr))
    except _Failure as failure:
        # The reason goes to the job's owner, and the hook's stderr only to the node's.
        reason = clip(printable(f"the node's bid hook {failure}"))
        said = stderr[-1000:].decode(errors="replace")
        log.warning("the bid hook failed", job=job, reason=reason, stderr=said)
        return CheckResult(decline=reason)


def _job_json(job: str, spec: JobSpec) -> bytes:
    """Every field, also those at their default, which the wire leaves out. `env` has only the names."""
    fields = asdict(spec) | {"resources": asdict(spec.resources), "env": list(spec.env)}
    del fields["origin"]
    return msgspec.json.encode({"id": job} | fields) + b"\n"


async def _output(command: str, stdin: bytes, stderr: bytearray) -> bytearray:
    stdout = bytearray()
    try:
        async with running(["/bin/sh", "-c", command], kill_strays=True) as process:
            assert process.stdin and process.stdout and process.stderr
            with anyio.move_on_after(TIMEOUT_S) as deadline:
                async with anyio.create_task_group() as group:
                    group.start_soon(_feed, process.stdin, stdin)
                    group.start_soon(_collect, process.stdout, stdout, group.cancel_scope)
                    group.start_soon(_collect, process.stderr, stderr, group.cancel_scope)
                    await process.wait()
    except OSError as error:
        raise _Failure(f"could not start: {error.strerror}") from None
    if max(len(stdout), len(stderr)) > MAX_OUTPUT_BYTES:
        raise _Failure(f"printed more than {format_size(MAX_OUTPUT_BYTES)}")
    if deadline.cancelled_caught:
        raise _Failure(f"did not answer within {format_duration(TIMEOUT_S)}")
    if code := process.returncode:
        raise _Failure(f"failed with exit code {code if code > 0 else 128 - code}")
    return stdout


async def _feed(pipe: ByteSendStream, data: bytes) -> None:
    # A hook need not read the job.
    with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError, OSError):
        async with pipe:
            await pipe.send(data)


async def _collect(pipe: ByteReceiveStream, into: bytearray, when_full: anyio.CancelScope) -> None:
    async for data in pipe:
        into += data
        if len(into) > MAX_OUTPUT_BYTES:
            when_full.cancel()
            return


def _parse_answer(output: bytearray) -> CheckResult:
    try:
        answer = msgspec.json.decode(output.strip() or b"{}", type=_Answer)
    except MALFORMED as error:
        raise _Failure(f'must print nothing, {{"decline": REASON}} or {{"surcharge": N}} ({error})') from None
    if answer.decline is not None:
        return CheckResult(decline=clip(printable(answer.decline.strip()) or "the node's bid hook declined"))
    return CheckResult(surcharge=answer.surcharge)
