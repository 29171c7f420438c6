"""Translates a container's volumes into mounts, inputs and local volumes."""

import base64
import posixpath
import re
from typing import Any

from msgspec.structs import replace

from bidwire.jobfile.foreign.given import Given
from bidwire.jobfile.foreign.objects import Objects
from bidwire.jobfile.foreign.pod_variables import PodVariables
from bidwire.jobfile.foreign.unsupported import Unsupported, mount_text, refusal, required
from bidwire.jobfile.inputs import MAX_INPUTS
from bidwire.manifests.field import Field
from bidwire.manifests.volumes import claim_request
from bidwire_shared.model.file_check import parts_of
from bidwire_shared.model.job import MAX_SPEC_BYTES
from bidwire_shared.model.units import format_size, quoted
from bidwire_shared.model.volumes import VolumeRequest


class PodVolumes:
    """`gpu_devices` are the volumes that hand a GPU to the container as a device file."""

    def __init__(
        self, objects: Objects, variables: PodVariables, given: Given, unsupported: Unsupported
    ) -> None:
        self._objects, self._given, self._unsupported = objects, given, unsupported
        self._variables = variables
        self._mounts: list[str] = []
        self._files: dict[str, bytes] = {}
        self._folders: list[str] = []
        self.gpu_devices: list[Field] = []
        self.requests: list[VolumeRequest] = []

    def read(self, volumes: Field, mounts: Field) -> dict[str, Any]:
        by_name = {volume["name"].text(): volume for volume in volumes}
        unused = dict(by_name)

        def read(mount: Field) -> None:
            refused = {"subPathExpr": "write the folder out, as subPath"}
            self._unsupported.sift(
                mount, "name mountPath readOnly subPath", "mountPropagation recursiveReadOnly", refused
            )
            name = mount["name"].text()
            if not (volume := by_name.get(name)):
                raise mount["name"].error(f"there is no volume {quoted(name)}: add it to volumes")
            unused.pop(name, None)
            self._add(volume, mount)

        self._unsupported.each(mounts, read)
        for volume in unused.values():
            self._unsupported.leave_out(volume.name)
        inputs = [
            {"source": f"data:;base64,{base64.b64encode(data).decode()}", "target": path}
            for path, data in self._files.items()
        ]
        # A folder that has another input in it exists anyway.
        above = {
            parts[:end]
            for parts in map(parts_of, (*self._files, *self._folders))
            for end in range(len(parts))
        }
        inputs += [
            {"data": "", "target": f"{path}/"} for path in self._folders if parts_of(path) not in above
        ]
        return {"mounts": self._mounts, "inputs": inputs}

    def _add(self, volume: Field, mount: Field) -> None:
        target = posixpath.normpath(posixpath.join("/", required(mount["mountPath"])))
        kinds = [key for key in volume.typed_keys() if key != "name"]
        if kinds[1:]:
            raise volume.error(f"a volume has one source, and this has {', '.join(map(quoted, kinds[:5]))}")
        kind = kinds[0] if kinds else "emptyDir"
        if self._given.has_path(target):
            self._unsupported.change(volume, f"what you give at {quoted(target)} takes its place")
        elif kind == "hostPath":
            path = required(self._unsupported.sift(volume[kind], "path", "type")["path"])
            path = posixpath.join(path, *filter(None, [mount["subPath"].text()]))
            if re.fullmatch(r"/dev/nvidia[0-9]+", path):
                self.gpu_devices.append(volume)
            elif path.startswith(("/dev/dri", "/dev/kfd")):
                raise refusal(volume, "Bidwire hands out NVIDIA's GPUs only")
            elif path.startswith("/dev/nvidia") or path == target == "/dev/shm":
                self._unsupported.leave_out(volume.name)
            else:
                self._mounts.append(mount_text(mount, path, target, mount["readOnly"].flag()))
        elif request := claim_request(volume["name"].text(), volume["ephemeral"]["volumeClaimTemplate"]):
            if mount["subPath"] or any(other.name == request.name for other in self.requests):
                raise refusal(
                    mount, "a local volume is mounted whole and once: keep one mount, without subPath"
                )
            self.requests.append(replace(request, target=target))
        elif kind in ("emptyDir", "ephemeral"):
            if kind == "emptyDir":
                self._unsupported.sift(volume[kind], "medium", "sizeLimit")
            # Each container has a /dev/shm as large as its memory.
            if target != "/dev/shm":
                self._folders.append(target)
                if kind == "emptyDir":
                    self._unsupported.change_if_set(
                        volume[kind]["medium"], "the folder is on the node's disk"
                    )
        elif kind == "downwardAPI" and not mount["subPath"]:
            for item in self._unsupported.sift(volume[kind], "items", "defaultMode")["items"]:
                text = self._variables.of_pod(item["fieldRef"]["fieldPath"].text())
                if text is None or "$" in text:
                    raise refusal(item, "a file cannot hold this, so pass it in a variable")
                self._files[f"{target}/{required(item['path'])}"] = text.encode()
        elif kind in ("configMap", "secret"):
            self._add_files(volume[kind], "Secret" if kind == "secret" else "ConfigMap", mount, target)
        else:
            raise refusal(
                volume,
                f"there is no {quoted(kind)} volume here: make it a hostPath,"
                f" or give a folder of the nodes with --mount PATH:{target}",
            )

    def _add_files(self, source: Field, kind: str, mount: Field, target: str) -> None:
        self._unsupported.sift(source, "name secretName items optional defaultMode")
        name = source["secretName"].text() or source["name"].text()
        if (data := self._objects.data(kind, name)) is None:
            if not source["optional"].flag():
                raise refusal(
                    source, f"add the {kind} {quoted(name)} to the file, or give --input {target}=upload:PATH"
                )
            self._unsupported.leave_out(source.name)
            return
        self._unsupported.change_if_set(
            source["defaultMode"], "the files are not executable: run a script with sh"
        )
        paths = {required(item["path"]): required(item["key"]) for item in source["items"]}
        if missing := sorted(set(paths.values()) - set(data)):
            raise source["items"].error(f"the {kind} has no key {quoted(missing[0])}: add it")
        files = {path: data[key] for path, key in paths.items()} or data
        if part := mount["subPath"].text():
            if part not in files:
                raise mount["subPath"].error(f"the {kind} has no file {quoted(part)}: name one of its keys")
            self._files[target] = files[part]
        else:
            self._files |= {f"{target}/{path}": content for path, content in files.items()}
        if len(self._files) > MAX_INPUTS or sum(map(len, self._files.values())) > MAX_SPEC_BYTES:
            self._files.clear()
            limit = f"{MAX_INPUTS} files or {format_size(MAX_SPEC_BYTES)}"
            raise source.error(f"this is above the limit of {limit}: give --input {target}=upload:PATH")
