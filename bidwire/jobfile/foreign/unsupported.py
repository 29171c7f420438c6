"""Accounts for every key of another scheduler's job, so that none is dropped in silence."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

from bidwire.jobfile.values import suggestion
from bidwire.manifests.field import Field, FieldError
from bidwire_shared.errors import InputError
from bidwire_shared.model.selectors import Selector, write_selector
from bidwire_shared.model.units import quoted

_T = TypeVar("_T")
_MAX_REFUSALS = 50


class _TooMany(InputError):
    """Ends the reading."""


class Unsupported:
    """Refusals are gathered, so that one run reports them all."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._refusals: dict[str, int] = {}
        self._left_out: list[str] = []
        self._changes: list[str] = []

    def add(self, error: InputError) -> None:
        self._refusals[error.message] = error.line if isinstance(error, FieldError) else 0
        if len(self._refusals) > _MAX_REFUSALS:
            raise _TooMany(self._report(f"more than {_MAX_REFUSALS}"))

    def refuse(self, field: Field, fix: str) -> None:
        self.add(refusal(field, fix))

    @contextlib.contextmanager
    def part(self) -> Iterator[None]:
        """An error ends only this part of the reading."""
        try:
            yield
        except _TooMany:
            raise
        except InputError as error:
            self.add(error)

    def each(self, items: Iterable[Field], read: Callable[[Field], _T]) -> list[_T]:
        """What `read` makes of each item that it does not refuse."""
        found = []
        with self.part():
            for item in items:
                with self.part():
                    found.append(read(item))
        return found

    def raise_refusals(self) -> None:
        if len(self._refusals) == 1:
            raise InputError(next(iter(self._refusals)))
        if self._refusals:
            raise InputError(self._report(str(len(self._refusals))))

    def _report(self, count: str) -> str:
        ordered = sorted(self._refusals, key=self._refusals.__getitem__)
        return "\n".join([f"{self._source} has {count} things to change:", *ordered])

    def sift(self, field: Field, read: str, harmless: str = "", refused: Mapping[str, str] = {}) -> Field:
        """Check a map's keys against those that the caller will `read`, and return the map.

        `read` and `harmless` are words apart. `refused` has what to do instead of each key.
        """
        known = {key.lower(): key for key in (*read.split(), *harmless.split(), *refused)}
        seen = set()
        for typed in field.typed_keys():
            value, key = field[typed], known.get(typed.lower())
            if typed.lower() in seen:
                self.add(value.error(f"duplicate key {quoted(typed)}: remove one of the two"))
            seen.add(typed.lower())
            if key is None:
                fix = suggestion(typed, list(known.values()), otherwise="remove it")
                self.add(value.error(f"Bidwire does not know the key {quoted(typed)}: {fix}"))
            elif value.is_empty() or key in read.split():
                continue
            elif key not in refused:
                self.leave_out(value.name)
            elif not value.is_false():
                self.refuse(value, refused[key])
        return field

    def leave_out(self, what: str) -> None:
        self._left_out.append(what)

    def change(self, field: Field, how: str) -> None:
        """Note that a field, or its default, does not mean quite the same here."""
        self._changes.append(f"{field.name}: {how}")

    def change_if_set(self, field: Field, how: str) -> None:
        if not field.is_empty() and not field.is_false():
            self.change(field, how)

    def warnings(self) -> list[str]:
        left_out = [f"left out, since the job runs without them: {', '.join(self._left_out)}"]
        return list(dict.fromkeys(self._changes)) + left_out * bool(self._left_out)


def refusal(field: Field, fix: str) -> InputError:
    return field.error(f"Bidwire cannot honour this: {fix}")


def required(field: Field) -> str:
    if not field.text():
        raise field.error("this is missing: give it a value")
    return field.text()


def only(field: Field, what: str, unsupported: Unsupported) -> Field:
    found = list(field)
    error = field.error(f"a job has one {what}, and this has {len(found)}: put each in a job of its own")
    if not found:
        raise error
    if found[1:]:
        unsupported.add(error)
    return found[0]


def mount_text(field: Field, source: str, target: str, read_only: bool) -> str:
    for path in source, target:
        if not path.startswith("/") or ":" in path:
            raise field.error(f"{quoted(path)} cannot be mounted: give a full path with no colon")
    return f"{source}:{target}:{'ro' if read_only else 'rw'}"


def words(field: Field) -> list[str]:
    return [item.text() for item in field]


def seconds(field: Field) -> str:
    """A number of seconds as a duration. Zero and absence give none."""
    count = field.count(10**10)
    return f"{count}s" if count else ""


def selector_text(field: Field, selector: Selector) -> str:
    try:
        return write_selector(selector)
    except InputError as error:
        raise field.error(str(error)) from None
