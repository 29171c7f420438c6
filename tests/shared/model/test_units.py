import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bidwire_shared.errors import InputError
from bidwire_shared.model import units
from bidwire_shared.model.resources import Resources
from bidwire_shared.model.units import parse_cpu, parse_duration, parse_gpu, parse_size
from bidwire_shared.wire import MAX_AMOUNT, MAX_SECONDS


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        *((parse_size, text, 8 * 10**9) for text in ("8G", "8GB", "8gb", " 8 GB ", "8e9B")),
        *((parse_size, text, 8 * 2**30) for text in ("8Gi", "8GiB", "8GIB", "8\xa0GiB", "8192mi")),
        (parse_size, "1.1GB", 1_100_000_000),
        (parse_size, "0", 0),
        *((parse_duration, text, 5400) for text in ("1h30m", "1H 30M", "1.5h", "90 min", "5400s")),
        (parse_duration, "250ms", 0.25),
        (parse_duration, "3 days", 259_200),
        (parse_duration, "0", 0),
        *((parse_cpu, text, 500) for text in ("0.5", ".5", "500m", "500M")),
        (parse_cpu, "1.001", 1001),
        (parse_gpu, "0.3333", 333),
        (parse_gpu, "2.0", 2000),
    ],
)
def test_quantities_are_read_in_any_usual_spelling(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    ("parse", "text", "fix"),
    [
        (parse_size, "8", "no unit: write 8MiB or 8GiB"),
        (parse_size, "8 gigs", "such as 512MiB"),
        (parse_size, "1,5GB", "point for decimals"),
        (parse_size, "-1GB", "negative"),
        (parse_size, "1e999GB", "limit of 64PiB"),
        (parse_duration, "30", "no unit: write 30s"),
        (parse_duration, "1h30", "such as 90s"),
        (parse_duration, "1:30", "1h30m or 1m30s"),
        (parse_duration, "inf", "not a duration"),
        (parse_duration, "999999w", "limit"),
        (parse_cpu, "nan", "500m"),
        (parse_cpu, "0.0001", "smallest share"),
        (parse_gpu, "1.5", "ask for 1 or 2"),
        (parse_gpu, "257", "limit of 256 GPUs"),
    ],
)
def test_a_bad_quantity_is_refused_with_the_likely_fix(parse, text, fix):
    with pytest.raises(InputError, match=fix):
        parse(text)


@given(st.text() | st.text("0123456789.eE+-, kKmMgGiBhsd", max_size=12))
def test_any_text_gives_a_bounded_number_or_an_input_error(text):
    for parse, most in (
        (parse_size, MAX_AMOUNT),
        (parse_duration, MAX_SECONDS),
        (parse_cpu, MAX_AMOUNT),
        (parse_gpu, 256_000),
    ):
        with contextlib.suppress(InputError):
            assert 0 <= parse(text) <= most


@given(st.integers(0, MAX_AMOUNT), st.floats(0, MAX_SECONDS))
def test_exact_forms_read_back_unchanged(amount, seconds):
    assert parse_size(units.exact_size(amount)) == amount
    assert parse_cpu(units.format_milli(amount)) == amount
    assert parse_duration(units.exact_duration(seconds)) == seconds


def test_quantities_are_written_for_people():
    sizes = [0, 999, 8 * 2**30, 8 * 10**9, 3 * 2**29, 16_654_321_000]
    assert [*map(units.format_size, sizes)] == ["0B", "999B", "8GiB", "8GB", "1.5GiB", "15.5GiB"]
    durations = [0, 0.25, 1.5, 59.99, 5400, 90_061]
    assert [*map(units.format_duration, durations)] == ["0s", "250ms", "1.5s", "1m", "1h30m", "1d1h"]
    assert [*map(units.format_milli, [0, 500, 10_000, -250])] == ["0", "0.5", "10", "-0.25"]
    assert units.describe_need(Resources(2000, 8 * 2**30, gpu_milli=500)) == "2 CPUs, 8GiB, 0.5 GPU"
    counted = [units.plural(1, "task"), units.plural(2000, "task"), units.plural(0, "retry")]
    assert counted == ["1 task", "2,000 tasks", "0 retries"]
