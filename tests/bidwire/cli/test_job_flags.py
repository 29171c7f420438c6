import contextlib
import os

import click
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bidwire.cli.flags.job import job_flags, job_from_flags
from bidwire.jobfile import make_job
from bidwire_shared.errors import InputError
from bidwire_shared.model.resources import Resources


@click.command()
@job_flags
@click.option("--dry-run", is_flag=True)
def submit(**params):
    return job_from_flags(params)


def job(*args):
    return submit.main(list(args), standalone_mode=False)


def test_flags_give_the_same_job_as_fields():
    typed = (
        "--name a --type batch --count 3 --engine process --cpu 2 --memory 1G --disk 2G --gpu 0.5"
        " --gpu-memory 4Gi --gpu-model A100,H100 --gpu-model T4 --select a=1 --select !b --min-version 0.1.0"
        " --env A=b=c --timeout 1m --kill-grace 0 --retries 1 --on-lost fail --priority -1"
        " --placement binpack --dry-run -- ls -l"
    )
    assert job(*typed.split()) == make_job(
        name="a",
        command=["ls", "-l"],
        count=3,
        resources={
            "cpu": 2,
            "memory": "1G",
            "disk": "2G",
            "gpu": 0.5,
            "gpu_memory": "4Gi",
            "gpu_model": ["A100", "H100", "T4"],
        },
        select="a=1, !b",
        min_version="0.1.0",
        env={"A": "b=c"},
        timeout="1m",
        kill_grace="0s",
        retries=1,
        on_lost="fail",
        priority=-1,
        placement="binpack",
    )


@pytest.mark.parametrize("dashes", [[], ["--"]])
def test_flags_after_the_first_word_belong_to_the_command(dashes):
    command = ("grep", "--count", "-f", "words", "--help", "--", "")
    spec = job("--count", "2", *dashes, *command)
    assert (spec.count, spec.command, spec.shell) == (2, command, False)


def test_shell_joins_the_words():
    spec = job("--shell", "echo $A", "|", "wc")
    assert (spec.command, spec.shell) == (("echo $A | wc",), True)


def test_a_bare_name_copies_the_variable(monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    assert job("--env", "TOKEN", "--env", "EMPTY=", "ls").env == {"TOKEN": "secret", "EMPTY": ""}


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text(
        "command: ls | wc\nretries: 3\ntimeout: 1h\nenv: {A: 1, B: 2}\nselect: a\n"
        "resources: {cpu: 4, gpu: 1, gpu_model: [A100, H100]}\n"
    )
    return str(path)


def test_flags_override_the_file_with_maps_merged_and_lists_replaced(file):
    flags = ["--env", "B=3", "--gpu-model", "T4", "--retries", "0", "--timeout", "none", "--select", ""]
    spec = job("-f", file, *flags, "true")
    assert spec.env == {"A": "1", "B": "3"}
    assert spec.resources == Resources(4000, gpu_milli=1000, gpu_models=("T4",))
    assert (spec.command, spec.shell, spec.retries, spec.timeout_s) == (("true",), False, 0, None)
    assert (spec.select, spec.origin.folder) == ("", "")


def test_a_workdir_flag_starts_at_the_caller_not_at_the_file(file):
    assert job("-f", file, "--workdir", "data").workdir == os.path.abspath("data")


def test_a_job_file_given_as_the_command_gets_a_hint(file):
    for path in file, "elsewhere.yaml":
        with pytest.raises(InputError, match="put -f before it"):
            job(path)


def test_a_file_of_settings_may_be_the_only_argument_of_an_image(file):
    assert job("--image", "linter", file).command == (file,)


def test_a_whole_command_in_one_word_gets_a_hint():
    with pytest.warns(UserWarning, match="all of 'cat a.json' is the program's name"):
        assert make_job(command=["cat a.json"]).command == ("cat a.json",)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("--memory 8 ls", "--memory: the size 8 has no unit"),
        ("--count 0 ls", "--count: 0 is too small"),
        ("--select a>b ls", "--select: .*number"),
        ("--min-version new ls", "--min-version: 'new' is not a version"),
        ("--env NOT_SET_ANYWHERE ls", "--env: 'NOT_SET_ANYWHERE' is not set"),
        ("--env =1 ls", "--env: '' cannot name"),
        ("--gpu-model T4 ls", "--gpu 1"),
        ("--cpu 1", "no command"),
        ("--shell", "--shell needs a command"),
    ],
)
def test_a_bad_flag_is_named(typed, message):
    with pytest.raises(InputError, match=message):
        job(*typed.split())


FLAGS = [param.opts[0] for param in submit.params if param.metavar and param.name not in ("file", "command")]


@given(st.lists(st.tuples(st.sampled_from(FLAGS), st.text()).map("=".join), max_size=2))
def test_any_flag_values_give_a_job_or_an_input_error(flags):
    with contextlib.suppress(InputError):
        assert job(*flags, "ls").command == ("ls",)
