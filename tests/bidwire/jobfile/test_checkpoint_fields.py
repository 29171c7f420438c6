"""Which checkpoints a job may have, and where its tasks then start."""

import pytest

from bidwire.jobfile.job import make_job
from bidwire_shared.errors import InputError

SWEEP = {"matrix": {"lr": [1, 2], "seed": [1, 2]}, "command": "python train.py {{lr}} {{seed}}"}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    (tmp_path / "scratch").symlink_to("/tmp")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"checkpoint": "../ckpt"}, "has a .. in it"),
        ({"checkpoint": "/tmp/ckpt"}, "is absolute"),
        ({"checkpoint": "~/ckpt"}, "starts with ~"),
        ({"checkpoint": "./"}, "the task's whole folder"),
        ({"checkpoint": "/", "image": "python"}, "is the root folder"),
        ({"checkpoint": "scratch/ckpt"}, "leads through a link"),
        ({"checkpoint": "train.py"}, "is a file"),
        ({"checkpoint_every": "10ms"}, "below the least of 0.1s"),
        ({"checkpoint": None, "checkpoint_every": "1m"}, "nothing to save"),
        ({"verify": "2/3"}, "cannot have a checkpoint"),
        ({"inputs": ["ckpt/data=https://example.org/d"]}, "lies in the checkpoint"),
        ({"checkpoint": "/data/c", "image": "python", "mounts": ["/srv:/data"]}, "lies in the mount"),
        ({"count": 2}, "share the checkpoint"),
        ({"count": 2, "command": "python -m train"}, "share the checkpoint"),
        ({"type": "service"}, "share the checkpoint"),
        ({"count": 2, "workdir": "/srv", "command": "true"}, "share the checkpoint"),
        (SWEEP | {"checkpoint": "ckpt-{{lr}}"}, "share the checkpoint"),
        ({"matrix": {"x": ["a", ".."]}, "checkpoint": "c/{{x}}"}, "has a .. in it"),
    ],
)
def test_what_cannot_be_safe_is_refused(fields, words):
    with pytest.raises(InputError, match=words):
        make_job(**{"command": "python train.py", "checkpoint": "ckpt"} | fields)


@pytest.mark.parametrize(
    "fields",
    [{}, {"count": 3, "checkpoint": "ckpt/{{index}}"}, SWEEP | {"checkpoint": "ckpt/{{lr}}-{{seed}}"}],
)
def test_tasks_with_a_checkpoint_each_start_in_the_callers_folder(fields, tmp_path):
    spec = make_job(**{"command": "python train.py", "checkpoint": "ckpt", "outputs": []} | fields)
    assert spec.origin.folder == str(tmp_path)


def test_tasks_that_need_nothing_from_the_callers_folder_get_their_own():
    with pytest.warns(UserWarning, match="each task starts in an empty folder"):
        assert make_job(command="/opt/train ckpt", checkpoint="ckpt", count=2).origin.folder == ""
