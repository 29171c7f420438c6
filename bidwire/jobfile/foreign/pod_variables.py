"""Translates a container's `env` and `envFrom`, and fills in $(NAME) by Kubernetes' rule."""

import math
import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from bidwire.jobfile.foreign.environment import Environment
from bidwire.jobfile.foreign.objects import Objects
from bidwire.jobfile.foreign.unsupported import Unsupported, refusal, required
from bidwire.manifests.field import Field
from bidwire.manifests.kubernetes import requests_of
from bidwire_shared.model.job import MAX_SPEC_BYTES
from bidwire_shared.model.task_env import as_template
from bidwire_shared.model.units import format_size, quoted
from bidwire_shared.wire import MAX_AMOUNT

_INDEX_NOTE = "batch.kubernetes.io/job-completion-index"


class _Piece(NamedTuple):
    text: str
    is_name: bool = False


class PodVariables:
    """`name` is the workload's, and `is_indexed` says that each of its pods has a completion index."""

    def __init__(
        self,
        pod: Field,
        name: str,
        is_indexed: bool,
        objects: Objects,
        env: Environment,
        unsupported: Unsupported,
    ) -> None:
        self._pod, self._name, self._is_indexed = pod, name, is_indexed
        self._objects, self._env, self._unsupported = objects, env, unsupported
        # References to references could make a small file as large as memory.
        self._room = MAX_SPEC_BYTES
        self._has_unknown_source = False

    def read(self, container: Field) -> None:
        self._unsupported.each(container["envFrom"], self._read_all)
        self._unsupported.each(container["env"], self._read_one)
        if self._is_indexed:
            self._env.templates.setdefault("JOB_COMPLETION_INDEX", "{{index}}")

    def command(self, container: Field) -> dict[str, list[str]]:
        """Every member of a cluster sees a job's command, so a secret is left for a shell to fill in."""
        program = [list(self._pieces(word)) for word in container["command"]]
        words = program + [list(self._pieces(word)) for word in container["args"]]
        late = sorted({piece.text for word in words for piece in word if self._is_late(piece)})
        if not late:
            texts = ["".join(map(self._template, word)).replace("$$", "$") for word in words]
            return {"entrypoint": texts[: len(program)], "command": texts[len(program) :]}
        if not program:
            raise refusal(
                container["args"],
                f"only the task has $({late[0]}), so give the image's entrypoint as command",
            )
        self._unsupported.change(
            container["command"], f"the image's sh starts it, to fill in {', '.join(late)}"
        )
        script = " ".join("".join(map(self._for_shell, word)) or "''" for word in words)
        return {"entrypoint": ["sh", "-c"], "command": [f"exec {script}"]}

    def _for_shell(self, piece: _Piece) -> str:
        if self._is_late(piece):
            return f'"${piece.text}"'
        return shlex.quote(text) if (text := self._template(piece).replace("$$", "$")) else ""

    def _is_late(self, piece: _Piece) -> bool:
        env, name = self._env, piece.text
        if not piece.is_name:
            return False
        return name not in env.templates or name in env.secrets or env.is_of_the_task(name)

    def _template(self, piece: _Piece) -> str:
        if piece.is_name and piece.text not in self._env.given:
            return self._env.templates[piece.text]
        return as_template(self._env.given[piece.text] if piece.is_name else piece.text)

    def _pieces(self, field: Field) -> Iterator[_Piece]:
        """$$ is $. A reference ends at the first ), and stays whole if it names no variable."""
        text = field.text()
        end = text.rfind(")") + 1
        parts = re.split(r"(\$\$|\$\([^)]*+\))", text[:end])
        parts[-1] += text[end:].replace("$$", "$")
        for at, part in enumerate(parts):
            name = part[2:-1]
            is_known = name in self._env.templates or (self._has_unknown_source and name in self._env.given)
            if at % 2 and is_known:
                piece = _Piece(name, is_name=True)
            else:
                piece = _Piece("$" if at % 2 and part == "$$" else part)
            self._spend(field, len(self._template(piece)))
            yield piece

    def _spend(self, field: Field, size: int) -> None:
        self._room -= size
        if self._room < 0:
            limit = format_size(MAX_SPEC_BYTES)
            raise field.error(f"the command and variables are above the limit of {limit}: use files")

    def _read_all(self, item: Field) -> None:
        self._unsupported.sift(item, "configMapRef secretRef prefix")
        kind = "Secret" if item["secretRef"] else "ConfigMap"
        reference = self._unsupported.sift(item[f"{kind}Ref"], "name optional")
        name = required(reference["name"])
        if (data := self._objects.data(kind, name)) is not None:
            for key, value in data.items():
                self._spend(item, len(value))
                text = as_template(value.decode(errors="surrogateescape"))
                self._env.set(item, item["prefix"].text() + key, text, is_secret=kind == "Secret")
        elif self._env.given or reference["optional"].flag():
            self._has_unknown_source = True
            self._unsupported.change(
                item, f"of the {kind} {quoted(name)}, the task has only what --env gives"
            )
        else:
            raise refusal(
                item, f"add the {kind} {quoted(name)} to the file, or give its variables with --env"
            )

    def _read_one(self, item: Field) -> None:
        name = required(self._unsupported.sift(item, "name value valueFrom")["name"])
        source = self._unsupported.sift(
            item["valueFrom"], "secretKeyRef configMapKeyRef fieldRef resourceFieldRef"
        )
        if source.is_empty():
            pieces = list(self._pieces(item["value"]))
            names = {piece.text for piece in pieces if piece.is_name}
            is_secret = any(name in self._env.secrets or name not in self._env.templates for name in names)
            self._env.set(item, name, "".join(map(self._template, pieces)), is_secret)
        elif source["fieldRef"]:
            path = self._unsupported.sift(source["fieldRef"], "fieldPath apiVersion")["fieldPath"]
            if (template := self.of_pod(required(path))) is not None:
                self._env.set(item, name, template)
            else:
                self._env.take(item, name, f"Kubernetes' {quoted(path.text())}")
        elif reference := source["resourceFieldRef"]:
            if amount := self._of_resources(
                self._unsupported.sift(reference, "resource divisor containerName")
            ):
                self._env.set(item, name, str(amount))
            else:
                self._env.take(item, name, "a resource that the container does not state")
        else:
            kind = "Secret" if source["secretKeyRef"] else "ConfigMap"
            reference = self._unsupported.sift(source[f"{kind}KeyRef"], "name key optional")
            holder = reference["name"].text()
            if (value := (self._objects.data(kind, holder) or {}).get(reference["key"].text())) is not None:
                self._spend(item, len(value))
                self._env.set(
                    item, name, as_template(value.decode(errors="surrogateescape")), kind == "Secret"
                )
            else:
                self._env.take(
                    item, name, f"the {kind} {quoted(holder)}", optional=reference["optional"].flag()
                )

    def of_pod(self, path: str) -> str | None:
        """A field of the pod as a template, or None if a task has nothing like it."""
        metadata = self._pod["metadata"]
        if found := re.fullmatch(r"metadata\.(labels|annotations)\['(.+)'\]", path):
            if found[2] == _INDEX_NOTE and self._is_indexed:
                return "{{index}}"
            if found[2].rpartition("/")[2] == "job-name":
                return as_template(self._name)
            value = metadata[found[1]][found[2]]
            return as_template(value.text()) if value else None
        unique = "${BIDWIRE_JOB_ID}-${BIDWIRE_TASK_INDEX}"
        return {
            "metadata.name": as_template(self._name) + ("" if self._pod["kind"] else f"-{unique}"),
            "metadata.namespace": as_template(self._objects.namespace),
            "metadata.uid": f"{unique}-${{BIDWIRE_ATTEMPT}}",
            "spec.nodeName": "${BIDWIRE_NODE}",
            "spec.serviceAccountName": as_template(
                self._pod["spec"]["serviceAccountName"].text() or "default"
            ),
        }.get(path)

    def _of_resources(self, reference: Field) -> int:
        part, _, resource = required(reference["resource"]).partition(".")
        need, _ = requests_of(self._pod, limits_first=part == "limits")
        milli = {
            "cpu": need.cpu_milli or 1000,
            "memory": need.memory_bytes * 1000,
            "ephemeral-storage": need.disk_bytes * 1000,
        }
        return math.ceil(milli.get(resource, 0) / ((reference["divisor"].quantity(MAX_AMOUNT) or 1) * 1000))
