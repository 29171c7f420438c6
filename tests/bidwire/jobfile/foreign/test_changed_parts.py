"""Changes each part of a full Bacalhau and Kubernetes job in turn."""

import contextlib

import pytest
import yaml

from bidwire_shared.errors import InputError
from tests.bidwire.jobfile.foreign import test_bacalhau, test_kubernetes

pytestmark = pytest.mark.parametrize(
    "full", [test_bacalhau.FULL, test_kubernetes.FULL], ids=["bacalhau", "kubernetes"]
)


def mutants(value):
    if isinstance(value, dict):
        for key, item in value.items():
            yield {name: kept for name, kept in value.items() if name != key}
            yield from (value | {key: changed} for changed in mutants(item))
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from ([*value[:at], changed, *value[at + 1 :]] for changed in mutants(item))
    yield from ([None], {"a": "b"}, "-1, é")


def with_stray_key(value):
    """The document with a key `stray` in each of its maps in turn."""
    if isinstance(value, dict):
        yield value | {"stray": "straying"}
        for key, item in value.items():
            yield from (value | {key: changed} for changed in with_stray_key(item))
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from ([*value[:at], changed, *value[at + 1 :]] for changed in with_stray_key(item))


def test_no_key_at_any_depth_is_dropped_in_silence(read, full):
    for document in with_stray_key(yaml.safe_load(full)):
        try:
            outcome = read(document)
        except InputError as error:
            outcome = error
        assert "stray" in str(outcome)


def test_a_wrong_value_anywhere_gives_a_job_or_an_input_error(read, full):
    for document in mutants(yaml.safe_load(full)):
        with contextlib.suppress(InputError):
            assert read(document)[0]["image"]
