import pytest

from bidwire_requester.config.settings import Config
from bidwire_requester.server.config_file import load_config
from bidwire_shared.errors import InputError


@pytest.fixture
def load(tmp_path):
    def from_text(text):
        path = tmp_path / "requester.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(path)

    return from_text


def test_units_are_resolved_and_the_rest_keep_their_defaults(load):
    config = load('min_version = "v1.2"\nlost_after = "1m30s"\nkeep_logs_size = "1GB"\nreplicas = 3')
    assert config == Config(min_version="1.2.0", lost_after_s=90, keep_logs_bytes=10**9, replicas=3)


def test_a_file_as_windows_saves_it_reads_the_same(load):
    assert load('\ufeffOver-Ask = 5\r\nLOST_AFTER = "2M"\r\n') == Config(over_ask=5, lost_after_s=120)


def test_a_fraction_stays_as_it_was_typed(load):
    assert load("min_version = 1.10\rkeep_jobs = 1e3\r") == Config(min_version="1.10.0", keep_jobs=1000)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("lost_after = 60", "lost_after: the duration 60 has no unit"),
        ("keep_bids_size = 100", "keep_bids_size: the size 100 has no unit"),
        ('lost_afer = "60s"', "unknown key 'lost_afer': did you mean lost_after"),
        ("[requester]\nover_ask = 3", "unknown key 'requester'"),
        ('lost_after = "0s"', "lost_after: it must be from 1s"),
        ("over_ask = true", "over_ask: write a whole number"),
        ("replicas = 7", "replicas: write a whole number from 1 to 5"),
        ("min_version = 1", "min_version: write a version in quotes"),
        ('min_version = "new"', "'new' is not a version"),
        ("over_ask = 1\nOVER_ASK = 2", "over_ask is set twice"),
        ("lost_after = 60s", "line 1.*not valid TOML.*need quotes"),
        ('over_ask = 1\nlost_after =\xa0"60s"', r"line 2, column 13, at '\\xa0'"),
        ("lost_after = \u201c60s\u201d", "at '\u201c'"),
        ("```toml\nover_ask = 1\n```", "line 1, column 1, at '`'"),
        ("keep_jobs = 100.000", "keep_jobs: .* could mean thousands"),
        pytest.param("a = " + "[" * 5000, "limit of 16 levels", id="deep"),
        pytest.param("over_ask = 1".encode("utf-16"), "save the file as UTF-8", id="utf-16"),
        pytest.param("#" * 2**21, "the limit of 1MiB", id="large"),
    ],
)
def test_a_mistake_is_named_with_its_file(load, text, said):
    with pytest.raises(InputError, match=rf"requester\.toml: .*{said}"):
        load(text)


def test_a_missing_file_is_an_input_error(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        load_config(tmp_path / "absent.toml")
