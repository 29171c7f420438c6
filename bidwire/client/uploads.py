"""Stores the files that jobs upload, each content once, and names them by their hash."""

import contextlib
import heapq
import logging
import os
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from bidwire.client.channel import Channel
from bidwire.client.hash_files import forget_hashes, pack_with_known_hashes
from bidwire.client.ignore_rules import IgnoreRules
from bidwire_shared.errors import BidwireError, InputError
from bidwire_shared.files.folder_transfer import send_folder
from bidwire_shared.files.packing import Packed
from bidwire_shared.files.safe_paths import Listing, describe, list_tree
from bidwire_shared.files.transfer_link import TransferLink
from bidwire_shared.model.job import Input, JobSpec
from bidwire_shared.model.units import format_size, quoted
from bidwire_shared.protocol.subjects import Subjects
from bidwire_shared.runtime.threads import in_thread

_NAMES_SHOWN = 5
_NEVER_MISSED = (".git", "__pycache__")
_log = logging.getLogger("bidwire")


def transfer_link(channel: Channel) -> TransferLink:
    subjects, client = Subjects(channel.address.prefix), channel.client_id
    inbox = subjects.client_inbox(client)
    return TransferLink(channel.address, subjects.client_files(client), inbox, channel.patience_s)


async def upload(
    channel: Channel, specs: list[JobSpec], on_transfer: Callable[[int, int, str], None]
) -> list[JobSpec]:
    """The jobs with each upload's `sha256` set. `on_transfer` hears the bytes stored, and their total."""
    sources = dict.fromkeys(item.source for spec in specs for item in spec.inputs if _is_unsent(item))
    folders: dict[str, Packed] = {}
    done = total = 0

    def progress(stored: int) -> None:
        on_transfer(done + stored, total, f"uploading {format_size(done + stored)} of {format_size(total)}")

    source = ""
    try:
        async with contextlib.aclosing(transfer_link(channel)) as link:
            for source in sources:
                listing = await in_thread(list_upload, source.removeprefix("upload:"))
                await link.check_size(sum(entry.size for entry in listing.entries))
                folders[source] = await in_thread(pack_with_known_hashes, source, listing)
                total += folders[source].size
            for source in sources:
                await send_folder(link, folders[source], progress=progress)
                done += folders[source].size
    except (BidwireError, OSError) as error:
        what = f"cannot upload {quoted(source.removeprefix('upload:'), 200)}"
        if isinstance(error, OSError):
            raise InputError(f"{what}: {describe(error)}") from None
        if error.code == "wrong_hash":
            forget_hashes(source)
        raise type(error)(f"{what}: {error.message}", error.code) from None

    def named(item: Input) -> Input:
        if not _is_unsent(item):
            return item
        return replace(item, sha256=folders[item.source].sha256, in_parts=bool(folders[item.source].parts))

    return [replace(spec, inputs=tuple(map(named, spec.inputs))) for spec in specs]


def list_upload(path: str) -> Listing:
    real = Path(os.path.realpath(path))
    if real.is_file():
        return list_tree(real.parent, {"": real.name})
    if not real.is_dir():
        raise InputError("there is no such file or folder")
    rules, ignored = IgnoreRules(real), []

    def ignores(name: str, is_folder: bool) -> bool:
        if (found := rules.ignores(name, is_folder)) and os.path.basename(name) not in _NEVER_MISSED:
            ignored.append(name + "/" * is_folder)
        return found

    listing = list_tree(real, {"": ""}, ignores)
    left_out = {"named by .gitignore": ignored, "linked to outside it": listing.strays}
    if said := [f"{_some(names)} ({why})" for why, names in left_out.items() if names]:
        _log.warning(
            "bidwire: the upload of %s leaves out %s: upload what you need of those by name",
            quoted(path, 200),
            ", and ".join(said),
        )
    return listing


def _some(names: list[str]) -> str:
    """Those nearest the top, since they say most."""
    shown = [
        quoted(name)
        for name in heapq.nsmallest(_NAMES_SHOWN, names, key=lambda name: (name.rstrip("/").count("/"), name))
    ]
    return ", ".join(shown) + (f" and {len(names) - len(shown):,} more" if len(names) > len(shown) else "")


def _is_unsent(item: Input) -> bool:
    return item.storage == "upload" and not item.sha256
