import pytest
from hypothesis import given
from hypothesis import strategies as st

from bidwire_shared.errors import InputError
from bidwire_shared.model.selectors import parse_selectors

LABELS = {"zone": "eu", "cores": "16", "example.org/card": "Tesla T4", "blank": "", "odd": "nan"}


def matches(text):
    return all(selector.matches(LABELS) for selector in parse_selectors(text))


@pytest.mark.parametrize(
    "text",
    [
        *("", "zone=eu", " zone == eu ,", "zone!=us", "rack!=a", "zone in (us, eu)", "zone IN(eu)"),
        *("zone notin (us)", "rack notin (a,b)", "zone", "! rack", "cores>9", "cores<16.5", 'blank=""'),
        *("example.org/card='Tesla T4'", "zone in (eu,us),cores>2,!rack"),
    ],
)
def test_selectors_that_match(text):
    assert matches(text)


@pytest.mark.parametrize(
    "text",
    [
        "zone=EU",
        "zone!=eu",
        "rack in (a)",
        "zone notin (eu)",
        "rack",
        "!blank",
        "cores>16",
        "zone<1",
        "odd>0",
    ],
)
def test_selectors_that_do_not_match(text):
    assert not matches(text)


def test_the_favour_prefix_is_taken_off_the_key():
    selectors = parse_selectors("favour_disk=ssd, !favor_spot, favourite=x")
    assert [(s.key, s.favoured) for s in selectors] == [("disk", True), ("spot", True), ("favourite", False)]


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("zone in eu", r"key in \(a, b\)"),
        ("zone in (eu", "write a list"),
        ("zone not in (eu)", "notin"),
        ("zone in ()", "write a list"),
        ("cores>=8", "> and < only"),
        ("cores>many", "plain number"),
        ("zone=", "no value"),
        ("a=1 and b=2", "commas"),
        ("a,,b", "commas"),
        ("favour_=x", "names no label"),
        ("a," * 9000, "limit of 16,384"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_selector_is_refused_with_the_likely_fix(text, fix):
    with pytest.raises(InputError, match=fix):
        parse_selectors(text)


PIECES = ["a", "1", " ", ",", "=", "!", "<", ">", "(", ")", " in ", " notin ", " İn ", "'", "favour_", "(a)"]


@given(st.text() | st.lists(st.sampled_from(PIECES), max_size=6).map("".join))
def test_any_text_gives_selectors_that_read_back_or_an_input_error(text):
    try:
        selectors = parse_selectors(text)
    except InputError:
        return
    assert parse_selectors(",".join(selector.text for selector in selectors)) == selectors
    assert all(selector.matches({"a": "1"}) in (True, False) for selector in selectors)


def test_a_letter_that_only_folds_to_an_operator_is_refused():
    with pytest.raises(InputError):
        parse_selectors("zone İn (eu)")
