"""The objects that stand beside the workload in a Kubernetes file, and that its pod may refer to."""

import binascii

from bidwire.jobfile.foreign.unsupported import Unsupported
from bidwire.manifests.field import Field
from bidwire_shared.model.units import quoted


class Objects:
    def __init__(self, found: list[tuple[str, Field]], namespace: str) -> None:
        self.namespace = namespace or "default"
        self._found = {(kind, item["metadata"]["name"].text()): item for kind, item in found}
        self._unused = dict.fromkeys(self._found)
        self._data: dict[tuple[str, str], dict[str, bytes]] = {}

    def get(self, kind: str, name: str) -> Field | None:
        self._unused.pop((kind, name), None)
        return self._found.get((kind, name))

    def data(self, kind: str, name: str) -> dict[str, bytes] | None:
        """The content of a ConfigMap or a Secret, if the file has it."""
        if (item := self.get(kind, name)) is None:
            return None
        if (kind, name) not in self._data:
            encoded, plain = ("data", "stringData") if kind == "Secret" else ("binaryData", "data")
            data = {key: _decoded(value) for key, value in item[encoded].items()}
            self._data[kind, name] = data | {key: text.encode() for key, text in item[plain].texts().items()}
        return self._data[kind, name]

    def leave_out_unused(self, unsupported: Unsupported) -> None:
        for kind, name in self._unused:
            unsupported.leave_out(f"the {kind[:60] or 'object'} {quoted(name)}")


def _decoded(field: Field) -> bytes:
    try:
        return binascii.a2b_base64("".join(field.text().split()), strict_mode=True)
    except ValueError:
        raise field.error("this is not base64: encode it") from None
