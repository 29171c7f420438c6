import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from bidwire_shared.text import printable


def test_controls_and_overrides_become_escapes():
    assert printable("a\x1b[2J\r\n\u202eb\x9b\udc80") == r"a\x1b[2J\r\n\u202eb\x9b\udc80"


def test_ordinary_text_of_any_script_is_unchanged():
    text = "naïve 訓練 שלום 👩\u200d🔬 C:\\data\u00a0set"
    assert printable(text) == text


@given(st.text(st.characters(categories=["Cc", "Cf", "Cs", "Zl", "Zp", "Ll"])))
def test_any_text_becomes_one_encodable_line(text):
    shown = printable(text).encode().decode()
    assert len(shown.splitlines()) <= 1
    assert "Cc" not in map(unicodedata.category, shown)
