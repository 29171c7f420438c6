"""The variables of another scheduler's job, as Bidwire's `env`."""

from collections.abc import Iterator

from bidwire.jobfile.foreign.given import Given
from bidwire.jobfile.foreign.unsupported import Unsupported
from bidwire.jobfile.variables import FromCaller, Verbatim, write_variables
from bidwire.manifests.field import Field
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.job_check import check_env
from bidwire_shared.model.task_env import NODE_VARIABLES, REFERENCE, as_template

_DEVICE_LISTS = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")
_NO_DEVICES = ("", "-1", "none", "void", "nodevfiles")


class Environment:
    """`templates` has each value in the form of `task_env`, so it can name the task's variables."""

    def __init__(self, given: Given, unsupported: Unsupported) -> None:
        self.given, self._unsupported = given, unsupported
        self.templates: dict[str, str] = {}
        self.secrets: set[str] = set()
        self._device_lists: dict[str, tuple[Field, str]] = {}

    def set(self, field: Field, name: str, template: str, is_secret: bool = False) -> None:
        try:
            check_env({name: template})
        except InputError as error:
            raise field.error(str(error)) from None
        if name in _DEVICE_LISTS:
            self._device_lists[name] = field, template
        if name in NODE_VARIABLES or name in _DEVICE_LISTS:
            self._unsupported.change(field, f"{name} is left out, since the node sets it for each task")
            return
        self.templates[name] = template
        self.secrets.discard(name)
        if is_secret:
            self.secrets.add(name)

    def take(
        self, field: Field, name: str, origin: str, callers_name: str = "", optional: bool = False
    ) -> None:
        """A value that only the other scheduler's `origin` has comes from the caller."""
        other = name if name in self.given else callers_name or name
        if (value := self.given.or_exported(other)) is not None:
            self.set(field, name, as_template(value), is_secret=True)
            if other not in self.given:
                self._unsupported.change(field, f"{name} is your own ${other}, in place of {origin}")
        elif optional:
            self._unsupported.change(field, f"{name} is not set: give it with --env, in place of {origin}")
        else:
            raise field.error(f"{name} comes from {origin}: give it with --env {name}=VALUE")

    def listed_gpus(self) -> Iterator[tuple[Field, int]]:
        """Each variable that makes GPUs visible, with their number. `all` counts as one."""
        for field, value in self._device_lists.values():
            if value.strip().lower() not in _NO_DEVICES:
                yield field, len(value.strip(", ").split(","))

    def document(self) -> dict[str, str]:
        spec = JobSpec(env=self.templates, env_templates=tuple(filter(self.is_of_the_task, self.templates)))
        written = write_variables(spec)
        return {
            name: FromCaller(written[name])
            if self.is_of_the_task(name)
            else Verbatim(value.replace("$$", "$"))
            for name, value in self.templates.items()
        }

    def is_of_the_task(self, name: str) -> bool:
        return any(REFERENCE.findall(self.templates[name]))
