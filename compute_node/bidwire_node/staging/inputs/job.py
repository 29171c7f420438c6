"""An input that is another job's output, read from wherever that job published it."""

import os
import stat
from pathlib import Path

from msgspec.structs import replace

from bidwire_node.staging.access_rules import AccessRules
from bidwire_node.staging.cache import IsCached
from bidwire_node.staging.inputs import local, upload
from bidwire_node.staging.inputs.target import Target
from bidwire_shared.errors import BidwireError, ClusterError, InputError
from bidwire_shared.files import s3, safe_paths
from bidwire_shared.files.archive import Place, no_such_part
from bidwire_shared.files.folder_transfer import for_each, receive_folder
from bidwire_shared.files.rank_merge import merge_rank, rank_folder
from bidwire_shared.files.s3_result import result_objects
from bidwire_shared.model.job import Input
from bidwire_shared.protocol.transfer import Accepted, ListAccepted, Result, location
from bidwire_shared.runtime.threads import in_thread


def check_job(rules: AccessRules, item: Input, unfinished: bool) -> float:
    publish = _publish(rules, item)
    folder = f"{publish.removesuffix('/')}/{item.job}"
    if item.reads_from == "local":
        return local.check_job(rules, Input(folder), False)
    if item.reads_from == "s3":
        rules.urls.check(f"{folder}/")
    return 0.0 if unfinished else rules.surcharge(upload.cached_as(rules, item.source))


async def fetch(rules: AccessRules, job: str, item: Input, target: Target) -> None:
    publish, read = _publish(rules, item), _READERS[item.reads_from]

    async def of_ranks(result: Result, ranks: list[int], path: str, place: Target) -> None:
        scratch, found = f".bidwire-ranks-{os.urandom(8).hex()}", []
        for part in (replace(result, rank=rank) for rank in ranks):
            name = f"{scratch}/{part.rank}"
            try:
                await read(rules, part, location(publish, part), path, Target(place.folder, name, name))
                found.append(part.rank)
            except InputError as error:
                if not (path and error.code == "not_found"):
                    raise
        if not found:
            raise no_such_part(path)
        await in_thread(_merge, scratch, found, place)

    async def bring(page: Accepted) -> None:
        async def one(index: int) -> None:
            result = Result(item.job, index, page.numbers[index - page.start])
            try:
                place = _folder_of(index, target, page.path) if page.in_folders else target
                if index in page.ranks:
                    await of_ranks(result, page.ranks[index], page.path, place)
                else:
                    await read(rules, result, location(publish, result), page.path, place)
            except BidwireError as error:
                raise ClusterError(f"task {index}: " * page.in_folders + error.message, error.code) from None

        await for_each(one, range(page.start, page.start + len(page.numbers)))

    page = Accepted(0, [], more=True)
    while page.more:
        start = page.start + len(page.numbers)
        await bring(page := await rules.link.accepted(ListAccepted(job, item.job, item.job_path, start)))
    if item.reads_from != "local":
        await upload.note_cached(rules, item.source)


def _publish(rules: AccessRules, item: Input) -> str:
    if not item.producer or not rules.offers(item.reads_from):
        raise InputError(f"the node does not offer the storage {item.reads_from}, where that job publishes")
    return item.producer.publish


def _merge(scratch: str, ranks: list[int], target: Target) -> None:
    """As `get` does. Where the input is a single file, it is the lowest rank's."""
    root, first = target.folder, f"{scratch}/{ranks[0]}"
    is_folder = stat.S_ISDIR(safe_paths.status_of(root, first).st_mode)
    for rank in ranks[1:] if is_folder else ():
        merge_rank(root, f"{scratch}/{rank}", first, rank_folder(first, rank))
    name = target.name if is_folder else target.file_name
    safe_paths.make_folder(root, name.rpartition("/")[0])
    safe_paths.move_tree(root, first, name)
    safe_paths.remove_tree(root / scratch)


def _folder_of(index: int, target: Target, path: str) -> Target:
    name = safe_paths.joined(target.name, str(index))
    return Target(target.folder, name, safe_paths.joined(name, path.rpartition("/")[2]))


async def _from_cluster(rules: AccessRules, result: Result, address: str, path: str, target: Target) -> None:
    await receive_folder(rules.link, result, Place(*target), upload.cache_of(rules), path)


async def _from_folder(rules: AccessRules, result: Result, address: str, path: str, target: Target) -> None:
    source = safe_paths.joined(address, path)
    try:
        await local.fetch(rules, result.job, Input(source), target)
    except InputError as error:
        raise InputError(f"{source}: {error.message}", error.code) from None


async def _from_s3(rules: AccessRules, result: Result, address: str, path: str, target: Target) -> None:
    source = safe_paths.joined(address, path)
    rules.urls.check(f"{address}/")

    def download(to: Path, is_cached: IsCached) -> str:
        start = f"{s3.split(source)[1]}/"
        objects = [each for each in result_objects(rules.s3, address) if f"{each.key}/".startswith(start)]
        if not objects:
            raise no_such_part(path)
        if not is_cached(version := str(objects)):
            rules.s3.download(source, objects, to)
        return version

    await rules.cache.use(rules.owner, source, lambda *args: in_thread(download, *args), target.copy)


_READERS = {"cluster": _from_cluster, "local": _from_folder, "s3": _from_s3}
