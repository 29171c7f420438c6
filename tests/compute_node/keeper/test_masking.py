"""Secrets are masked in a task's output, however it is cut into reads."""

from hypothesis import given
from hypothesis import strategies as st

from bidwire_node.keeper.output.masking import Masker


def masked(secrets, *chunks):
    masker = Masker(secrets)
    return b"".join(masker.mask(chunk) for chunk in [*chunks, b""])


@given(
    st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=3),
    st.lists(st.text("abcd", min_size=1, max_size=6).map(str.encode), min_size=1, max_size=8),
)
def test_no_secret_is_left_and_the_cuts_change_nothing(secrets, chunks):
    found = masked(secrets, *chunks)
    assert found == masked(secrets, b"".join(chunks))
    assert not any(secret.encode() in found for secret in secrets)


def test_output_that_cannot_start_a_secret_is_not_held_back():
    masker = Masker(["hf_secret"])
    assert masker.mask(b"step 1\r") == b"step 1\r"
    assert (masker.mask(b"token hf_"), masker.mask(b"other")) == (b"token ", b"hf_other")


def test_each_line_of_a_key_is_masked_but_not_its_brackets():
    key = '{\n  "private_key": "0123456789"\n}\n'
    assert masked([key], key.encode()) == b"***\n"
    assert masked([key], b'{\r\n\t"private_key": "0123456789"\r\n}') == b"{\r\n\t***\r\n}"
