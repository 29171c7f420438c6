"""What the caller gives beside another scheduler's file, in place of that scheduler's secrets and volumes."""

import os
from collections import UserDict

from bidwire.jobfile.fields import Settings
from bidwire.jobfile.variables import resolve
from bidwire_shared.model.file_check import parts_of


class Given(UserDict[str, str]):
    """The values of `--env`, by name."""

    def __init__(self, overrides: Settings) -> None:
        super().__init__(overrides.get("env", {}))
        paths = [item.target or "" for key in ("mounts", "inputs") for item in overrides.get(key, ())]
        self._paths = {parts_of(path) for path in (*paths, *overrides.get("outputs", ())) if path[:1] == "/"}
        self.settings = frozenset(overrides)
        self.has_gpu = not {"gpu_milli", "gpu_memory_bytes"}.isdisjoint(overrides.get("resources", {}))

    def __getitem__(self, name: str) -> str:
        # Its warnings come when the job's variables are resolved.
        return resolve({name: self.data[name]}, lambda _: None)[0][name]

    def or_exported(self, name: str) -> str | None:
        return self[name] if name in self else os.environ.get(name)

    def has_path(self, path: str) -> bool:
        """Whether a `--mount`, `--input` or `--output` is at this path of the container."""
        return parts_of(path) in self._paths
