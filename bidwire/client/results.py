"""Fetches a job's results and checkpoints into `FOLDER/INDEX/`, from wherever they were published."""

import contextlib
import logging
import os
import re
from collections.abc import AsyncIterable, Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import anyio
from msgspec.structs import replace

from bidwire.client.channel import Channel
from bidwire.client.result_folder import is_in_the_way, put_in_place, read_record, record_of
from bidwire.client.uploads import transfer_link
from bidwire_shared.errors import BidwireError, ClusterError, InputError
from bidwire_shared.files import safe_paths
from bidwire_shared.files.archive import Place
from bidwire_shared.files.checkpoint_manifest import apply_manifest
from bidwire_shared.files.folder_transfer import receive_folder
from bidwire_shared.files.rank_merge import merge_rank, rank_folder
from bidwire_shared.files.s3 import S3
from bidwire_shared.files.s3_result import result_objects
from bidwire_shared.model.sweep import fill_text
from bidwire_shared.model.units import plural, quoted
from bidwire_shared.protocol import api
from bidwire_shared.protocol.transfer import Result, location
from bidwire_shared.protocol.views import AttemptView, CheckpointView, JobStatus, TaskView
from bidwire_shared.runtime.threads import in_thread

_AT_ONCE = 4
_MARKED_AT_ONCE = 10_000
# How often a save, or the requester, may turn out to have been replaced during one fetch.
_REPLACEMENTS = 10
_PARTIAL = re.compile(r"\.([0-9]+)\.partial-[0-9a-f]{8}")
# The other tasks would fare no better.
_FATAL = ("unreachable", "refused", "forbidden", "missing_extra")
_log = logging.getLogger("bidwire")


def _chosen_attempt(job: JobStatus, task: TaskView, number: int | None) -> AttemptView | None:
    """The one asked for, else the accepted one, else the newest with a result that needs no verdict."""
    published = {attempt.number: attempt for attempt in task.attempts if attempt.has_result}
    if number is not None:
        return published.get(number)
    if task.accepted in published:
        return published[task.accepted]
    return published[max(published)] if published and not job.spec.verify else None


class _Chosen(NamedTuple):
    """Whose outputs to fetch of a task, and which save. There is at least one of the two."""

    task: TaskView
    attempt: AttemptView | None
    save: CheckpointView | None


def _choose(job: JobStatus, task: TaskView, number: int | None) -> _Chosen | None:
    attempt, save = _chosen_attempt(job, task, number), task.checkpoint
    if save and (number not in (None, save.attempt) or (save.removed and attempt)):
        save = None
    return _Chosen(task, attempt, save) if attempt or save else None


class Fetcher:
    """One `get`. `on_transfer` hears how many results are done, of those known so far."""

    def __init__(
        self, channel: Channel, folder: Path, force: bool, on_transfer: Callable[[int, int, str], None]
    ) -> None:
        self._channel, self._link, self._s3 = channel, transfer_link(channel), S3()
        self._folder, self._force, self._on_transfer = folder, force, on_transfer
        self._written: dict[int, _Chosen] = {}
        self._in_the_way: list[int] = []
        self._failures: dict[int, BidwireError] = {}
        self._leftovers: dict[str, list[Path]] = {}
        self._done = self._known = 0

    async def fetch(self, pages: AsyncIterable[JobStatus], attempt: int | None) -> list[Path]:
        """The folders that it wrote. What can be fetched is, before an error names what could not."""
        async with contextlib.aclosing(self._link):
            async for page in pages:
                await self._take(page, attempt)
        return self._outcome()

    async def _take(self, page: JobStatus, number: int | None) -> None:
        if not page.readable:
            raise InputError(
                f"job {page.id} belongs to {page.owner}: ask them to run `bidwire share {page.id}`",
                "forbidden",
            )
        chosen = [found for task in page.tasks if (found := _choose(page, task, number))]
        if not chosen:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if not self._known:
                self._leftovers = _leftovers_in(self._folder)
        except OSError as error:
            raise InputError(f"cannot make the folder {safe_paths.describe(error)}") from None
        self._known += len(chosen)
        waiting = iter(chosen)
        async with anyio.create_task_group() as workers:
            for _ in range(_AT_ONCE):
                workers.start_soon(self._work, page, waiting, workers.cancel_scope)
        if any(error.code in _FATAL for error in self._failures.values()):
            self._outcome()
        written = [self._written[each.task.index] for each in chosen if each.task.index in self._written]
        parts = [
            (task.index, attempt.number, rank)
            for task, attempt, _ in written
            if attempt
            for rank, part in enumerate(attempt.parts)
            if part.result and not part.fetched
        ]
        results = [(index, number) for index, number, rank in parts if not rank]
        saves = [(task.index, save.save) for task, _, save in written if save and not save.fetched]
        if parts or saves:
            # The files are here all the same, and the cluster only keeps its copies for longer.
            with contextlib.suppress(ClusterError):
                members = [part for part in parts if part[2]]
                for at in range(0, len(members) or 1, _MARKED_AT_ONCE):
                    mark = api.MarkFetched(page.id, results, saves, members[at : at + _MARKED_AT_ONCE])
                    await self._channel.ask(mark, type(None))

    def _outcome(self) -> list[Path]:
        others = f" (fetched {plural(len(self._written), 'other result')})" if self._written else ""
        if self._failures:
            index = min(self._failures, key=lambda index: (self._failures[index].code not in _FATAL, index))
            error, more = self._failures[index], len(self._failures) - 1
            which = f"task {index}" + (f" and {more:,} more" if more else "")
            raise type(error)(f"cannot get the result of {which}: {error.message}{others}", error.code)
        if self._in_the_way:
            first, more = self._folder / str(min(self._in_the_way)), len(self._in_the_way) - 1
            which = f"{quoted(str(first), 200)} " + (f"and {more:,} more exist" if more else "exists")
            record = read_record(first)
            whose = f", from attempt {record.attempt} of job {record.job}" if record else ""
            raise InputError(
                f"{which} already{whose}: overwrite with --force, or choose another folder{others}", "exists"
            )
        return [self._folder / str(index) for index in sorted(self._written)]

    async def _work(self, job: JobStatus, chosen: Iterator[_Chosen], scope: anyio.CancelScope) -> None:
        for each in chosen:
            task = each.task
            self._on_transfer(self._done, self._known, f"fetched {self._done:,} of {self._known:,} results")
            try:
                await self._get(job, each)
            except OSError as error:
                self._failures[task.index] = ClusterError(safe_paths.describe(error), "system")
            except BidwireError as error:
                self._failures[task.index] = ClusterError(error.message, error.code)
                if error.code in _FATAL:
                    scope.cancel()
            self._done += 1

    async def _get(self, job: JobStatus, chosen: _Chosen) -> None:
        """The result gets its name only once it is whole."""
        task, attempt, save = chosen
        root, name = self._folder.resolve(), str(task.index)
        if not self._force and is_in_the_way(root / name, record_of(job, task, attempt, save)):
            self._in_the_way.append(task.index)
            return
        partial = root / f".{name}.partial-{os.urandom(4).hex()}"
        # One level down, so that writing fails if another `get` takes the folder for a killed one's.
        draft = partial / name
        draft.mkdir(parents=True)
        try:
            for leftover in self._leftovers.pop(name, ()):
                await in_thread(_remove_leftover, leftover, partial)
            if attempt:
                nodes = {rank: part.node for rank, part in enumerate(attempt.parts) if part.result}
                await self._download_ranks(job, Result(job.id, task.index, attempt.number), nodes, draft)
            if save:
                save = await self._add_checkpoint(job, chosen, save, draft)
            # Another `get` may have written there during a long transfer.
            if not self._force and is_in_the_way(root / name, record_of(job, task, attempt, save)):
                self._in_the_way.append(task.index)
                return
            if aside := await in_thread(put_in_place, root, draft, record_of(job, task, attempt, save)):
                _log.warning(
                    "bidwire: %s held another result, which is now in %s", self._folder / name, aside
                )
        finally:
            safe_paths.remove_tree(partial)
        self._written[task.index] = chosen._replace(save=save)

    async def _download_ranks(
        self, job: JobStatus, result: Result, nodes: dict[int, str], target: Path
    ) -> None:
        """Those that `nodes` has, into the one folder."""
        root, name = target.parent, target.name
        for at, (rank, node) in enumerate(nodes.items()):
            folder = root / "rank" if at else target
            folder.mkdir(exist_ok=True)
            await self._download(job, replace(result, rank=rank), node, folder)
            if result.save:
                await in_thread(apply_manifest, root, folder.name)
            if at:
                await in_thread(merge_rank, root, folder.name, name, rank_folder(name, rank))

    async def _download(self, job: JobStatus, result: Result, node: str, target: Path) -> None:
        if job.spec.publisher == "cluster":
            await self._from_cluster(result, target)
        else:
            await download_published(self._s3, job, result, node, target)

    async def _add_checkpoint(
        self, job: JobStatus, chosen: _Chosen, save: CheckpointView, draft: Path
    ) -> CheckpointView:
        """Put it among the outputs. Gives the save that it got: a later one, if that came meanwhile."""
        task, root = chosen.task, draft.parent
        named = task.parameters | {"index": str(task.index)} if job.spec.matrix else {}
        name = f"{draft.name}/{safe_paths.plain_name(fill_text(job.spec.checkpoint, named))}"
        saver = next((each for each in task.attempts if each.number == save.attempt), task.attempts[-1])
        nodes = {rank: part.node for rank, part in enumerate(saver.parts)}
        for left in reversed(range(_REPLACEMENTS)):
            try:
                result = Result(job.id, task.index, save.attempt, save.save)
                await self._download_ranks(job, result, nodes, root / "save")
                break
            except (BidwireError, OSError):
                request = api.GetStatus(job.id, ((task.index, task.index + 1),))
                latest = (await self._channel.ask(request, JobStatus)).tasks[0].checkpoint
                if not (left and latest and latest.save != save.save):
                    raise
                save = latest
                for folder in "save", "rank":
                    safe_paths.remove_tree(root / folder)
        # Where the two overlap, the outputs of an attempt that did not succeed may be torn.
        outputs_stand = chosen.attempt is not None and chosen.attempt.state == "succeeded"
        await in_thread(_merge, root, "save", name, outputs_stand)
        return save

    async def _from_cluster(self, result: Result, draft: Path) -> None:
        for left in reversed(range(_REPLACEMENTS)):
            try:
                await receive_folder(self._link, result, Place.at(draft))
                return
            except ClusterError as error:
                if error.code != "forbidden" or not (left and self._channel.address.admin):
                    raise
            # A requester learns from this that we are an admin, and it may be a new one.
            await self._channel.ask(api.GetStatus(result.job, limit=0), JobStatus)


async def download_published(s3: S3, job: JobStatus, result: Result, node: str, target: Path) -> None:
    """A result that is in S3 or in a folder."""
    # Not the address that the node reported, which could be any folder of this machine.
    address = location(job.spec.publish, result)
    if job.spec.publisher == "s3":
        await in_thread(_from_s3, s3, address, target)
    else:
        await in_thread(_from_folder, Path(address.removeprefix("file://")), node, target)


def _merge(root: Path, save: str, name: str, outputs_stand: bool) -> None:
    parent, _, last = name.rpartition("/")
    with safe_paths.open_folder(root, parent, create=True) as folder:
        if last in os.listdir(folder):
            if outputs_stand:
                safe_paths.move_tree(root, name, save)
            safe_paths.remove_tree(last, folder)
    safe_paths.move_tree(root, save, name)


def _leftovers_in(folder: Path) -> dict[str, list[Path]]:
    """What killed runs of `get` have left, by task."""
    leftovers: dict[str, list[Path]] = {}
    for path in folder.iterdir():
        if match := _PARTIAL.fullmatch(path.name):
            leftovers.setdefault(match[1], []).append(path)
    return leftovers


def _remove_leftover(leftover: Path, partial: Path) -> None:
    """It is moved away first, in case its `get` still runs."""
    with contextlib.suppress(OSError):
        safe_paths.remove_tree(leftover.rename(partial / leftover.name))


def _from_s3(s3: S3, address: str, target: Path) -> None:
    s3.download(f"{address}/", result_objects(s3, address), target)


def _from_folder(source: Path, node: str, target: Path) -> None:
    if not source.is_dir():
        raise ClusterError(
            f"it is in {quoted(str(source), 200)} on the node {quoted(node)}, and this machine has no such"
            " folder: mount it, or copy it from there",
            "not_found",
        )
    safe_paths.copy_tree(safe_paths.list_tree(source, {"": ""}), target, "")
