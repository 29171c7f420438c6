"""Reads the local volumes of nodes and pods, in the forms that open-simulator has for them."""

from pathlib import Path

from bidwire.manifests.field import Field, File, documents
from bidwire.manifests.volumes import KINDS, claim_request, size_of
from bidwire.simulator.trace import read_text
from bidwire_shared.errors import InputError
from bidwire_shared.model.units import quoted
from bidwire_shared.model.volumes import MAX_VOLUMES, Volume, VolumeKind, VolumeRequest
from bidwire_shared.wire import MAX_AMOUNT

_NODE_NOTE, _POD_NOTE = "simon/node-local-storage", "simon/pod-local-storage"
_MAX_NAME = 253


def node_volumes(node: Field, name: str, folder: Path) -> dict[str, Volume]:
    """What is not yet in use, by name. A file NAME.json in the node's `folder` replaces its annotation."""
    file = folder / f"{name}.json"
    storage = None
    if "/" not in name and len(name.encode(errors="replace")) < 250 and file.is_file():
        storage = next(documents(File(str(file), any_case=True), read_text(file)), None)
        if not storage:
            raise InputError(f"{file} is empty: give the node's vgs and devices there, or remove it")
    # The file of that name may also be the node's own manifest.
    if storage is None or storage["kind"]:
        storage = node["metadata"]["annotations"][_NODE_NOTE].embedded()
    _check_keys(storage, "vgs", "devices")
    volumes: dict[str, Volume] = {}

    def add(item: Field, kind: VolumeKind, used: int) -> None:
        own = (item["device"].text() or item["name"].text() or str(len(volumes)))[:_MAX_NAME]
        if own in volumes:
            raise item.error(f"the node already has a volume {quoted(own)}: give each its own name")
        if len(volumes) == MAX_VOLUMES:
            raise item.error(f"the node has more volumes than the limit of {MAX_VOLUMES}")
        if (left := size_of(item["capacity"]) - used) > 0:
            volumes[own] = Volume(kind, left)

    for group in storage["vgs"]:
        add(group, "shared", group["requested"].count(MAX_AMOUNT))
    for device in storage["devices"]:
        add(device, _kind(device["mediaType"], "ssd", "hdd"), MAX_AMOUNT * device["isAllocated"].flag())
    return volumes


def pod_volumes(pod: Field, templates: Field) -> tuple[VolumeRequest, ...]:
    """Its local claims, with its StatefulSet's `templates`. Without any, those of its annotation."""
    claims = [*templates, *(each["ephemeral"]["volumeClaimTemplate"] for each in pod["spec"]["volumes"])]
    # Their names mean nothing here, and would make shapes differ.
    requests = [found for at, claim in enumerate(claims) if (found := _request(f"v{at}", claim))]
    if not requests:
        _check_keys(storage := pod["metadata"]["annotations"][_POD_NOTE].embedded(), "volumes")
        requests = [
            VolumeRequest(f"v{at}", size_of(item["size"]), _kind(item["kind"], *KINDS))
            for at, item in enumerate(storage["volumes"])
        ]
    if len(requests) > MAX_VOLUMES:
        raise pod.error(f"the pod has more volumes than the limit of {MAX_VOLUMES}")
    return tuple(requests)


def _request(name: str, claim: Field) -> VolumeRequest | None:
    """A misspelt local class must not read as one on the network."""
    typed = claim["spec"]["storageClassName"]
    if not (found := claim_request(name, claim)) and typed.text().lower().startswith(
        ("open-local-", "yoda-")
    ):
        raise typed.error(f"{quoted(typed.text())} names no kind: end it with lvm, device-ssd or device-hdd")
    return found


def _check_keys(storage: Field, *known: str) -> None:
    """A misspelt key must not read as having no volumes."""
    if unknown := [key for key in storage.typed_keys() if key.lower() not in known]:
        raise storage[unknown[0]].error(f"unknown key {quoted(unknown[0])}: write {' or '.join(known)}")


def _kind(typed: Field, *known: str) -> VolumeKind:
    if (word := typed.text().strip().lower()) not in known:
        raise typed.error(f"{quoted(typed.text())} is not a kind of volume: write {' or '.join(known)}")
    return KINDS[word]
