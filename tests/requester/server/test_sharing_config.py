import pytest

from bidwire_requester.config.settings import User
from bidwire_requester.server.config_file import load_config
from bidwire_shared.errors import InputError
from bidwire_shared.protocol.subjects import subject_id


def load(tmp_path, text):
    (tmp_path / "c.toml").write_text(text)
    return load_config(tmp_path / "c.toml")


def test_the_default_fills_in_what_a_user_leaves_out(tmp_path):
    config = load(
        tmp_path,
        '[users.ada]\nweight = 2\n[users."bo.b"]\ngpus = "none"\n[users.cy]\ngpus = 0\n'
        '[users.Default]\ngpus = 128\nWeight = 0.5\n[preemption]\nmin-runtime = "90s"\n',
    )
    assert config.user("ada") == User(2, 128_000)
    assert config.user(subject_id("bo.b")) == User(0.5, None)
    assert config.user("cy") == User(0.5, 0)
    assert config.user("anyone") == User(0.5, 128_000)
    assert config.min_runtime_s == 90


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("[users.ada]\nweight = 0", "users.ada.weight: write a number from 0.001"),
        ("[users.ada]\nweight = nan", "users.ada.weight: write a number"),
        ("[users.ada]\nweight = true", "users.ada.weight: write a number"),
        ("[users.ada]\ngpus = -1", "users.ada.gpus: "),
        ("[users.ada]\ngpu = 1", "did you mean gpus?"),
        ("[users]\ngpus = 1", "name is missing"),
        ("[users.ada.b]\ngpus = 1", "a dot in quotes"),
        ("[users.default]\n[users.DEFAULT]", "set twice"),
        ("[users.ada]\nlost_after = '1m'", "above the first"),
        ("[users.ada]\nmin_runtime = '1m'", r"below \[preemption\]"),
        ("min_runtime = '1m'", r"below a \[preemption\]"),
        ("[preemption]\nmin_runtime = 10", "preemption.min_runtime: "),
        ("[user.ada]\nweight = 2", "did you mean users?"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, error):
    with pytest.raises(InputError, match=error):
        load(tmp_path, text)
