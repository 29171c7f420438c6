"""Brings a task's inputs into its folder and publishes its outputs, by the storages and publishers."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import anyio
from msgspec.structs import replace

from bidwire_node.check_result import CheckResult
from bidwire_node.engines.as_task import as_task
from bidwire_node.engines.node_rights import NodeRights
from bidwire_node.engines.rights import AGENTS, Rights
from bidwire_node.keeper.processes.spawn import cause
from bidwire_node.keeper.protocol import Staged, StartError
from bidwire_node.settings import NodeSettings
from bidwire_node.staging.access_rules import AccessRules
from bidwire_node.staging.cache import InputCache
from bidwire_node.staging.find_outputs import find_outputs
from bidwire_node.staging.inputs import STORAGES
from bidwire_node.staging.inputs.target import target_of
from bidwire_node.staging.local_files import check_result_place
from bidwire_node.staging.publishers import PUBLISHERS
from bidwire_node.staging.url_rules import UrlRules
from bidwire_shared.errors import BidwireError, InputError
from bidwire_shared.files.archive import content_digest
from bidwire_shared.files.safe_paths import describe
from bidwire_shared.files.transfer_link import TransferLink
from bidwire_shared.model.file_check import parts_of, shown_address
from bidwire_shared.model.job import JobSpec
from bidwire_shared.protocol.subjects import Subjects, subject_id
from bidwire_shared.protocol.transfer import NO_ROOM, Result, location
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.runtime.disk import is_disk_full
from bidwire_shared.runtime.threads import in_thread
from bidwire_shared.transport.address import Address
from bidwire_shared.wire import clip

FIRST_PAUSE_S = 1.0
LONGEST_PAUSE_S = 30.0
# Each holds a few megabytes of memory.
_MAX_PUBLISHING = 4
# Small results have turns of their own, so that they wait for no large one.
_SMALL_BYTES = 64 * 1024
_MAX_PUBLISHING_SMALL = 16
# A cache must not undo a placement that the job chose, nor gather a service on one node.
_TIE_BREAK = 1e-5


class TaskFailure(Exception):
    """Fails an attempt. The message is the cause, for the job's owner."""

    def __init__(self, message: str, error: BidwireError | OSError | None = None) -> None:
        super().__init__(message)
        code = error.code if isinstance(error, BidwireError) else None
        self.store_full = code in NO_ROOM
        self.may_pass = self.store_full or is_disk_full(error) or code == "unavailable"
        self.job_removed = code == "removed"


class Published(NamedTuple):
    """`result` is where the outputs are. With an `error` too, it has those that the task did leave.

    A `note` is for the task's stderr.
    """

    result: str | None = None
    digest: str = ""
    error: str | None = None
    note: str | None = None


class Files:
    """Makes no connection until a job needs one. Raises `InputError` for a bad `--allow-url`."""

    def __init__(self, settings: NodeSettings, address: Address) -> None:
        subjects, node = Subjects(address.prefix), subject_id(settings.name)
        self._rules = rules = AccessRules(
            settings.allow_paths,
            UrlRules(settings.allow_urls),
            InputCache(settings.state_dir, settings.cache_bytes),
            TransferLink(address, subjects.up_files(node), subjects.node_inbox(node)),
        )
        self.close, self.watch_disk = rules.link.aclose, rules.cache.watch_disk
        self.has_cached = rules.cache.has
        self.rights = NodeRights(settings)
        self._publishing = asyncio.Semaphore(_MAX_PUBLISHING)
        self._publishing_small = asyncio.Semaphore(_MAX_PUBLISHING_SMALL)
        self.storages = tuple(filter(rules.offers, STORAGES))
        self.publishers = tuple(filter(rules.offers, PUBLISHERS))

    def check_job(self, spec: JobSpec, owner: str = "", confined: bool = False) -> CheckResult:
        surcharge, rules = 0.0, self._rules.for_task(owner, self.rights.of_job(confined))
        try:
            for item in spec.inputs:
                _require("storage", item.storage, self.storages)
                start, placeholder, _ = item.source.partition("{{") if spec.matrix else (item.source, "", "")
                storage = STORAGES[item.storage]
                surcharge += storage.check_job(rules, replace(item, source=start), bool(placeholder))
            if spec.outputs or spec.checkpoint:
                _require("publisher", spec.publisher, self.publishers)
                PUBLISHERS[spec.publisher].check(rules, spec.publish)
        except InputError as error:
            return CheckResult(clip(error.message), for_good=True)
        spreads = spec.placement != "auto" or spec.keeps_running
        return CheckResult(surcharge=surcharge * _TIE_BREAK if spreads else surcharge)

    def rules_for(self, owner: str, staged: Staged) -> AccessRules:
        return self._rules.for_task(owner, self.rights.of_attempt(staged))

    async def stage(
        self, job: str, spec: JobSpec, folder: Path, owner: str = "", confined: bool = False
    ) -> None:
        """Raises `TaskFailure`. An input that fills the folder itself comes first, and the others on top."""
        rules = self._rules.for_task(owner, self.rights.of_job(confined))
        for item in sorted(spec.inputs, key=lambda item: bool(parts_of(item.target))):
            try:
                _require("storage", item.storage, self.storages)
                await STORAGES[item.storage].fetch(rules, job, item, target_of(item, folder))
            except (BidwireError, OSError) as error:
                what = shown_address(item.source or item.target)
                raise TaskFailure(f"cannot fetch the input {what}: {cause_of(error)}") from None

    async def check_place(self, staged: Staged) -> None:
        """Raises `TaskFailure` now, and not after a long run, if the task's user may not write its result."""
        if staged.user and JobSpec(publish=staged.publish).publisher == "local":
            rights = self.rights.of_attempt(staged)
            try:
                await as_task(check_result_place, rights, self._rules.paths, staged.publish)
            except (BidwireError, OSError) as error:
                where = shown_address(staged.publish)
                raise TaskFailure(f"cannot publish to {where}: {cause_of(error)}") from None

    async def publish(
        self,
        result: Result,
        outputs: Sequence[str],
        publish: str,
        folder: Path,
        hashed: bool,
        before: bytes = b"",
        patience_s: float | None = None,
        stalled: Callable[[], None] = lambda: None,
        rights: Rights = AGENTS,
    ) -> Published:
        """Raises `TaskFailure`. The `digest`, of the outputs' names and contents, is made only if `hashed`.

        What has its stamp in `before` is left out. Without `patience_s` there is one try. With it, a store
        that is down or full is tried for that long, and the cluster's own until it has room. `stalled` is
        called before the first wait. The agent reads `folder`, a real path, and writes with `rights`.
        """
        try:
            listing, fault, note = await in_thread(find_outputs, folder, outputs, before)
            digest = await in_thread(content_digest, listing) if hashed else ""
        except (BidwireError, OSError) as error:
            raise TaskFailure(f"cannot read the outputs: {cause_of(error)}") from None
        if not listing.entries:
            return Published(None, digest, fault)
        name, address = JobSpec(publish=publish).publisher, location(publish, result)
        rules = self._rules.for_task("", rights)
        is_small = sum(entry.size + len(entry.name) for entry in listing.entries) <= _SMALL_BYTES
        began, pause_s = anyio.current_time(), FIRST_PAUSE_S
        while True:
            try:
                _require("publisher", name, self.publishers)
                PUBLISHERS[name].check(rules, address)
                async with self._publishing_small if is_small else self._publishing:
                    await PUBLISHERS[name].publish(rules, listing, result, address)
                return Published(address, digest, fault, note)
            except (BidwireError, OSError) as error:
                failure = TaskFailure(f"cannot publish to {shown_address(publish)}: {cause_of(error)}", error)
            if patience_s is None or not failure.may_pass:
                raise failure
            if not failure.store_full and anyio.current_time() + pause_s > began + patience_s:
                raise failure
            if pause_s == FIRST_PAUSE_S:
                log.warning("holding a result", job=result.job, task=result.index, cause=str(failure))
                stalled()
            await anyio.sleep(pause_s)
            pause_s = min(pause_s * 2, LONGEST_PAUSE_S)

    async def report(self, result: Result) -> None:
        """Tell the cluster of a result that was published after its attempt's end. Raises `TaskFailure`."""
        try:
            await self._rules.link.report(result)
        except BidwireError as error:
            raise TaskFailure(f"cannot report the result: {error.message}", error) from None


def explain(step: str, error: Exception) -> str:
    """No job may stop the agent, so even a fault of ours fails only its attempt."""
    if isinstance(error, StartError | TaskFailure | BidwireError):
        return str(error)
    if not isinstance(error, OSError):
        import traceback

        log.warning(f"failed to {step}", trace="".join(traceback.format_exception(error)))
    return f"cannot {step}: {cause(error)}"


def _require(kind: str, name: str, offered: tuple[str, ...]) -> None:
    if name not in offered:
        raise InputError(f"the node does not offer the {kind} {shown_address(name)}")


def cause_of(error: BidwireError | OSError) -> str:
    return describe(error) if isinstance(error, OSError) else error.message
