"""What a user wrote does what they meant, or a message names the cause."""

import json
import shlex
import sys

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from bidwire.cli.commands.submit import submit
from bidwire.jobfile import job_document, load_job, make_job
from bidwire.jobfile.variables import Verbatim
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import Mount
from bidwire_shared.model.sweep import fill
from bidwire_shared.model.task_env import job_variables
from tests.bidwire.cli.test_job_flags import job

OF_THE_TASK = {"PATH": "/node/bin", "HOME": "/home/node", "BIDWIRE_TASK_INDEX": "7"}


@pytest.fixture(autouse=True)
def caller(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_TOKEN", "hf_$HOME$$")
    monkeypatch.setenv("PYTHONPATH", "/caller")
    monkeypatch.delenv("UNSET", raising=False)


@pytest.fixture
def said(monkeypatch):
    def said(line):
        words = ["--dry-run", *shlex.split(line)]
        monkeypatch.setattr(sys, "argv", ["bidwire", "submit", *words])
        result = CliRunner().invoke(submit, words)
        return result.stderr + str(result.exception or "")

    return said


@pytest.mark.parametrize(
    ("name", "typed", "seen"),
    [
        ("PATH", "/opt/x:$PATH", "/opt/x:/node/bin"),
        ("PYTHONPATH", ".:${PYTHONPATH}", "."),
        ("PYTHONPATH", "$PYTHONPATH", "/caller"),
        ("HF_TOKEN", "${HF_TOKEN}", "hf_$HOME$$"),
        ("A", "Bearer $HF_TOKEN at $HOME", "Bearer hf_$HOME$$ at /home/node"),
        ("A", "~/cache/run-$BIDWIRE_TASK_INDEX", "/home/node/cache/run-7"),
        ("A", r"/a:~/b:c~/d:\~/e", "/a:/home/node/b:c~/d:~/e"),
        ("A", "${UNSET:-0.1}", "0.1"),
        ("A", "$OTHER/x", "/home/node/other/x"),
        ("A", r"\$HOME costs $5, pa$$WORD $", "$HOME costs $5, pa$$WORD $"),
    ],
)
def test_a_variable_is_filled_in_from_the_job_the_task_or_the_caller(tmp_path, name, typed, seen):
    (tmp_path / "job.json").write_text(json.dumps({"command": "ls", "env": {name: typed}}))
    other = "--env", "OTHER=$HOME/other"
    for spec in job("--env", f"{name}={typed}", *other, "ls"), job("-f", "job.json", *other):
        assert job_variables(spec, OF_THE_TASK)[name] == seen


def test_an_unset_variable_is_named_once_and_no_part_of_a_password_is(said):
    lines = said("--env 'A=/x:$UNSET/a:$UNSET/b' --env 'B=pa$sword' --count 2 echo {{index}}").splitlines()
    assert [("$UNSET" in line, "sword" in line) for line in lines] == [(True, False), (False, False)]


def test_a_copied_variable_and_a_sweeps_value_are_never_read_again():
    spec = job("--env", "HF_TOKEN", "--env", "A=$HOME/{{v}}", "--matrix", "v=${HOME}$$", "ls")
    seen = job_variables(fill(spec, 0, spec.values_of(0)), OF_THE_TASK)
    assert seen == {"HF_TOKEN": "hf_$HOME$$", "A": "/home/node/${HOME}$$"}


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.lists(st.sampled_from(["$", "\\", "{", "}", "HOME", "${HOME}", "~/", "a", ":"])).map("".join))
def test_a_dry_run_gives_the_same_variables_back(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "again.json"
    spec = make_job(command="ls", env={"A": Verbatim(text), "B": "$HOME/$A"})
    path.write_text(json.dumps(job_document(spec)))
    assert job_variables(load_job(path), OF_THE_TASK) == {"A": text, "B": f"/home/node/{text}"}


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [("2:00:00", 7200), ("100:00:00", 360_000), ("0:01:30", 90), ("3-00:00:00", 259_200), ("1-12", 129_600)],
)
def test_a_time_may_be_written_as_slurm_writes_it(typed, seconds):
    assert job("--timeout", typed, "ls").timeout_s == seconds


def test_index_is_filled_in_for_a_count_too():
    spec = job("--count", "3", "--output", "out/{{index}}", "echo", "{{index}}")
    task = fill(spec, 2, spec.values_of(2))
    assert (spec.count, task.command, task.outputs) == (3, ("echo", "2"), ("out/2",))


def test_mounts_and_stop_signals_are_read(tmp_path):
    spec = job("--image", "a", "--mount", "/data:ro", "--mount", "set:/in", "--stop-signal", "sigusr1")
    assert spec.mounts == (Mount("/data", "/data", True), Mount(f"{tmp_path}/set", "/in"))
    assert (spec.stop_signal, job("--stop-signal", "2", "ls").stop_signal) == ("USR1", "INT")


@pytest.mark.parametrize(
    "command",
    [
        """-- python -c "print('{{item}}')" """,
        """-- uv run python3.12 -u -c "print('{{item}}')" """,
        """-- awk -v a=1 '/{{item}}/' file""",
        """-- sed -i 's/a/{{item}}/' file""",
        """-- sqlite3 db "select '{{item}}'" """,
        """--shell "python -c \\"print('{{item}}')\\"" """,
        """--shell "python - <<EOF\nprint('{{item}}')\nEOF" """,
        """--shell "echo 'print(\\"{{item}}\\")' | python3" """,
        """--shell "echo echo {{item}} | sh" """,
        """--shell "#!/usr/bin/env python3\nprint('{{item}}')" """,
    ],
)
def test_a_value_that_would_change_source_code_is_refused(said, command):
    assert "would not stay text: pass it in a variable" in said(f"""--matrix "item=it's" {command}""")
    assert said(f"--matrix item=a/b.txt {command}") == ""


@pytest.mark.parametrize(
    "command",
    [
        "-- python train.py -c {{item}}",
        "-- python -m train -c {{item}}",
        "-- python -c 'import sys' {{item}}",
        "-- awk -v a={{item}} 1 {{item}}",
        "-- sed -n 1p {{item}}",
        "--shell 'echo {{item}} | python train.py'",
        "--shell 'echo {{item}} | sh count.sh'",
        "--shell 'echo {{item}}; python'",
    ],
)
def test_a_value_that_is_only_data_may_be_anything(said, command):
    assert said(f"""--matrix "item=it's" {command}""") == ""


def test_a_sweep_keeps_a_scripts_first_line_first():
    spec = make_job(command="#!/bin/bash\necho {{v}}", matrix={"v": ["it's"]})
    assert fill(spec, 0, ["it's"]).command[0].startswith("#!/bin/bash\nbidwire_value_0=")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--env 'A=${UNSET}' ls", "A takes $UNSET from here, and that is not set"),
        ("--env 'A=x$UNSET' ls", "no variable here, so that stays as typed"),
        ("--env 'D=$(date +%F)' ls", "which no shell runs here"),
        ("--env 'D=`date`' ls", "which no shell runs here"),
        ("--env 'A=${B%x}' ls", "only a shell reads"),
        ("--env 'A=$B' --env 'B=$A' ls", "goes in a circle"),
        ("--env A=1,B=2 ls", "give B an --env of its own"),
        ("--env CUDA_VISIBLE_DEVICES=0 ls", "ask for GPUs with --gpu"),
        ("--env BIDWIRE_TASK_INDEX=3 ls", "the node sets BIDWIRE_TASK_INDEX"),
        ("--timeout 2:30 ls", "write 2h30m or 2m30s"),
        ("--gpu 1 --gpu 2 ls", "--gpu takes one value"),
        ("python train.py --gpu 1", "--gpu comes after the command's first word"),
        ("--shell -- python -c 'import os'", "the shell splits 'import os'"),
        ("-- echo '$BIDWIRE_TASK_INDEX'", "no shell reads a command that is a list"),
        ("-- make '>' log", "no shell reads a command that is a list"),
        ("-- cat '~/notes'", "no shell reads a command that is a list"),
        ("-- echo {{lr}}", "{{lr}} stays as typed"),
        ("--output '*.pt' ls", "is a pattern"),
        ("--output a,b ls", "give each output apart"),
        ("--output 'out-$BIDWIRE_TASK_INDEX' ls", "write {{index}}"),
        ("--workdir '/data/$USER' ls", "no $USER filled in"),
        ("--upload . --workdir /data ls", "finds the upload in $BIDWIRE_INPUTS"),
        ("--publish /data ls", "nothing to publish"),
        ("--matrix seed=1-5 echo {{seed}}", "is the one value"),
        ("--matrix 'lr=0.1 0.2' echo {{lr}}", "is the one value"),
        ("--matrix lr=[0.1,0.2] echo {{lr}}", "leave the brackets out"),
        ("--matrix lr=0.1, echo {{lr}}", "is empty"),
        ("--type service --retries 2 ls", "retries changes nothing"),
        ("--type ops --placement spread ls", "placement changes nothing"),
        ("--image a --entrypoint 'python -u'", "give each word apart"),
        ("--mount /data ls", "a mount is for a container"),
        ("--image a --mount type=bind,src=/a,dst=/b", "write PATH, PATH:TARGET"),
        ("--image a --mount /a:b", "is relative"),
        ("--image a --mount /a:/out --output /out", "is also an input or output"),
        ("--stop-signal STOP ls", "is not a signal to stop with"),
        ("-f job.yaml --output b", "--output replaces what the file gives"),
        ("-f job.yaml", "HF_TOKEN is empty: write ${HF_TOKEN}"),
    ],
)
def test_a_message_names_the_cause(said, tmp_path, line, message):
    (tmp_path / "job.yaml").write_text("command: ls\noutputs: [a]\nenv:\n  HF_TOKEN:\n")
    assert message in said(line)


@pytest.mark.parametrize(
    "line",
    [
        "-- python train.py --gpu 1",
        "-- sh -c '$CMD'",
        "-- awk '{print $NF}'",
        "--shell 'echo a b'",
        "-- grep a$",
    ],
)
def test_nothing_is_said_of_a_job_that_is_as_meant(said, line):
    assert said(line) == ""


def test_variables_cannot_multiply_without_end():
    env = {"V0": "x" * 100} | {f"V{n}": f"$V{n - 1}" * 10 for n in range(1, 12)}
    with pytest.raises(InputError, match="above the limit"):
        make_job(command="ls", env=env)
