import contextlib
import datetime
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from bidwire.jobfile import job_document, load_job, make_job
from bidwire.jobfile.fields import FIELDS, RESOURCES
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import JobSpec, Origin
from bidwire_shared.model.resources import Resources
from bidwire_shared.runtime.host_id import machine_id

SAMPLES = {
    "yaml": """\
name: sweep
command: [python, train.py]
type: batch
count: 100
engine: process
resources:
  cpu: 500m
  memory: 8GiB
  disk: 1GB
  gpu: 0.5
  gpu_memory: 12Gi
  gpu_model: [A100, H100]
select: zone in (eu, us), favour_disk=ssd
min_version: 0.1.0
env: {LR: 0.010}
workdir: /data/project
timeout: 1h30m
kill_grace: 0s
retries: 2
on_lost: fail
priority: -5
placement: spread
""",
    "json": """\
{"name": "sweep", "command": ["python", "train.py"], "count": 100,
 "resources": {"cpu": 0.5, "memory": "8GiB", "disk": "1GB", "gpu": 0.5, "gpu_memory": "12Gi",
               "gpu_model": "A100, H100"},
 "select": ["zone in (eu, us)", "favour_disk=ssd"], "min_version": "0.1.0", "env": {"LR": 0.010},
 "workdir": "/data/project", "timeout": "90m", "kill_grace": 0, "retries": 2, "on_lost": "fail",
 "priority": -5, "placement": "spread", "engine": null}
""",
    "toml": """\
# A sweep.
Name = "sweep"
COMMAND = ["python", "train.py"]
count = 100
select = "zone in (eu, us), favour_disk=ssd"
min_version = "0.1.0"
env.LR = 0.010
workdir = "/data/project"
timeout = "1.5H"
kill_grace = "0s"
retries = 2
on_lost = "Fail"
priority = -5
placement = "spread"
[Resources]
CPU = 0.5
memory = "8gib"
disk = "1GB"
gpu = 0.5
gpu_memory = "12GiB"
gpu_model = ["A100", "H100"]
""",
}
SWEEP = JobSpec(
    command=("python", "train.py"),
    name="sweep",
    count=100,
    resources=Resources(500, 8 * 2**30, 10**9, 500, 12 * 2**30, ("A100", "H100")),
    select="zone in (eu, us), favour_disk=ssd",
    min_version="0.1.0",
    env={"LR": "0.010"},
    workdir="/data/project",
    timeout_s=5400,
    kill_grace_s=0,
    retries=2,
    on_lost="fail",
    priority=-5,
    placement="spread",
)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")

    def load(content, ending="yaml"):
        path = folder / f"job.{ending}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return msgspec.structs.replace(load_job(path), origin=None)

    return load


@pytest.mark.parametrize("ending", SAMPLES)
def test_each_format_gives_the_same_job_however_it_was_saved(load, ending, monkeypatch):
    text = SAMPLES[ending]
    assert load(text, ending) == SWEEP
    assert load("\ufeff\r\n" + text.replace("\n", "\r\n"), ending.upper()) == SWEEP
    assert load(text.replace("\n", "\r"), "txt") == SWEEP
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert msgspec.structs.replace(load_job("-"), origin=None) == SWEEP


def test_text_stays_as_it_was_typed(load):
    words = ["NO", "1.10", "010", "1:30", "null", "~", "True", "1e3", "2024-01-01"]
    env = "".join(f"  V{index}: {word}\n" for index, word in enumerate(words))
    spec = load(f"name: 010\ncommand: [echo, {', '.join(words)}]\ncount: 010\nenv:\n{env}  NO:\n  no: x\n")
    assert (spec.name, spec.count, spec.command) == ("010", 10, ("echo", *words))
    assert spec.env == {f"V{index}": word for index, word in enumerate(words)} | {"NO": "", "no": "x"}


def test_a_string_runs_through_the_shell_and_an_empty_field_keeps_its_default(load):
    spec = load("---\ncommand: ls | wc\ntimeout:\nresources:\nenv: null\n---\n")
    assert spec == JobSpec(command=("ls | wc",), shell=True)


def test_null_in_quotes_or_with_a_tag_is_text(load):
    assert [load(f"command: ls\nname: {name}").name for name in ("null", "'null'", "!!str null")] == [
        "",
        "null",
        "null",
    ]


def test_an_alias_repeats_a_value(load):
    assert load("name: &n train\ncommand: [echo, *n]").command == ("echo", "train")


def test_a_relative_workdir_starts_at_the_file(tmp_path, monkeypatch):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/a.yaml").write_text("command: ls\nworkdir: ../data")
    monkeypatch.chdir(tmp_path)
    assert load_job("jobs/a.yaml").workdir == str(tmp_path / "data")


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("ending", "content", "message"),
    [
        ("yaml", "comand: ls", "unknown key 'comand': did you mean 'command'"),
        ("yaml", "resources: {memroy: 1G}", "'memroy' in resources: did you mean 'memory'"),
        ("yaml", "gpus: 1", "did you mean 'gpu' under 'resources'"),
        ("toml", "[resources]\ncount = 2", "move it to the top level"),
        ("yaml", "name: a\nname: b", "line 2: duplicate key 'name'"),
        ("yaml", "env: {A: 1, A: 2}", "duplicate key 'A'"),
        ("json", '{"env": {"A": 1, "A": 2}}', "duplicate key 'A'"),
        ("toml", "count = 1\ncount = 2", "line 2.*overwrite a value of 'count'.*set each key once"),
        ("toml", "[env]\n[env]", "line 2.*env.*twice"),
        ("toml", "env = {A = 1, A = 2}", "Duplicate .* key 'A'"),
        ("yaml", "resources: {cpu: 1, CPU: 2}", "duplicate key 'CPU' in resources"),
        ("json", '{"name": null, "Name": "b"}', "duplicate key 'Name'"),
        ("toml", "count = 1\nCount = 2", "duplicate key 'Count'"),
        ("yaml", "resources: {memory: 8}", "resources.memory: the size 8 has no unit"),
        ("json", '{"timeout": 30}', "timeout: the duration 30 has no unit"),
        ("toml", "kill_grace = 10s", "need quotes"),
        ("yaml", "count: 1000001", "count: 1,000,001 is above the limit of 1,000,000"),
        ("yaml", "count: 1.000", "not a whole number"),
        ("yaml", "type: servce", "type: 'servce' is not supported: did you mean 'service'"),
        ("yaml", "placement: spred", "did you mean 'spread'"),
        ("yaml", "select: !spot", "as a tag: put the value in quotes"),
        ("yaml", "select: ! spot", "as a tag"),
        ("yaml", "command: [a, {{lr}}]", "line 1: a key must be text.*in quotes"),
        ("yaml", "select: {zone: eu}", "zone=eu"),
        ("yaml", "command: [echo, a: b]", "command: .* in quotes"),
        ("yaml", "env: [A=1]", "env: expected a map"),
        ("yaml", "resources:\n\tcpu: 1", "line 2.*not tabs"),
        ("yaml", "name:\xa0a\ncommand: ls", "line 2.*no-break spaces"),
        ("yaml", "command: a\n---\ncommand: b", "line 3: a second job"),
        ("yaml", "command: *nothing", "undefined alias"),
        ("yaml", "command: &a [*a]", "limit of 16 levels"),
        ("yaml", "name: a", "no command"),
        ("yaml", "command: ls\nenv:\n\xa0\xa0NAME: a", r"unknown key '\\xa0"),
        ("toml", 'count = 1\nname =\xa0"a"', r"line 2, column 7, at '\\xa0'"),
        ("json", '```json\n{"command": "ls"}\n```', "line 1, column 1, at '`'"),
        ("yaml", "[" * 17 + "]" * 17, "limit of 16 levels"),
        ("yaml", "# nothing", "found nothing"),
        ("json", "[]", "found a list"),
        ("json", '{"command": "a",}', "line 1, column"),
        ("json", r'{"command": "\ud800"}', "UTF-8"),
        ("yaml", "command: ls".encode("utf-16"), "save the file as UTF-8"),
        ("yaml", LAUGHS, "aliases expand the file past the limit of 1MiB"),
        ("yaml", "#" * 2**20 + "\n", "limit of 1MiB"),
        *((ending, "[" * 100_000, "limit of 16 levels") for ending in ("yaml", "json")),
        ("json", "[" * 17 + "]" * 17, "limit of 16 levels"),
        ("toml", "a = " + "[" * 100_000, "limit of 16 levels"),
        ("toml", "a." * 400_000 + "a = 1", "limit of 16 levels"),
        ("toml", "count = 0x" + "f" * 5000, "too long"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_bad_file_is_refused_with_its_name_and_the_likely_fix(load, ending, content, message):
    with pytest.raises(InputError, match=rf"job\.{ending}: .*{message}"):
        load(content, ending)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"absent\.yaml: cannot read.*No such file"):
        load_job(tmp_path / "absent.yaml")


def test_python_values_make_a_job_that_starts_where_the_caller_stands():
    spec = make_job(
        command=["cat", Path("a"), 3],
        resources={"gpu": 1 / 3},
        timeout=datetime.timedelta(hours=2),
        name=None,
    )
    assert spec == JobSpec(
        command=("cat", "a", "3"),
        resources=Resources(gpu_milli=333),
        timeout_s=7200,
        origin=Origin(machine_id(), os.getcwd(), os.environ["PATH"]),
    )
    assert make_job(command="ls", workdir="/data").origin == Origin(machine_id(), "", os.environ["PATH"])


def test_a_caller_whose_folder_was_deleted_can_still_submit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    assert make_job(command="ls").origin.folder == ""
    with pytest.raises(InputError, match="give a full path"):
        make_job(command="ls", workdir="data")


def test_making_a_job_imports_no_file_parser():
    code = "import sys, bidwire.jobfile as j; j.make_job(command='ls'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()
    assert not {"yaml", "tomllib", "semver"} & set(modules)


def test_every_attribute_of_a_job_has_a_field():
    assert {field.target for field in FIELDS.values()} - {"uploads"} | {
        "shell",
        "origin",
        "env_templates",
        "encrypted_secrets",
        "merge_output",
        "git",
        "terminal",
    } == set(JobSpec.__struct_fields__)
    assert {field.target for field in RESOURCES.values()} == set(Resources.__struct_fields__)


def test_the_printed_job_loads_back(load):
    assert load(yaml.safe_dump(job_document(SWEEP))) == SWEEP
    assert job_document(make_job(command="ls", resources={"cpu": "500m"})) == {
        "command": "ls",
        "resources": {"cpu": 0.5},
    }


SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(st.characters(), max_size=10),
    st.from_regex(r"[0-9]{1,9}(\.[0-9]{1,4})?(GiB|KB|m|h|ms)?", fullmatch=True),
    st.sampled_from(["null", "~", "NO", "010", "fail", "~\0", "a,b"]),
)
VALUES = (
    SCALARS | st.lists(SCALARS, max_size=3) | st.dictionaries(st.just("A") | SCALARS, SCALARS, max_size=2)
)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("key", [*FIELDS, *RESOURCES])
@given(value=VALUES)
def test_any_value_gives_an_input_error_or_a_job_that_loads_back(load, key, value):
    fields = {"resources": {"gpu": 1, key: value}} if key in RESOURCES else {key: value}
    try:
        spec = msgspec.structs.replace(make_job(**{"command": "ls"} | fields), origin=None)
    except InputError:
        return
    assert load(json.dumps(job_document(spec)), "json") == spec
    assert load(yaml.safe_dump(job_document(spec))) == spec


@pytest.mark.parametrize("ending", SAMPLES)
@given(
    noise=st.binary(max_size=8) | st.text("[]{}:,&*!|>'\"#%@?=.-\\ \n\tau1", max_size=8).map(str.encode),
    start=st.integers(0, 400),
    cut=st.integers(0, 400),
)
@pytest.mark.filterwarnings("ignore:.*is the program's name")
def test_a_damaged_file_gives_a_job_or_an_input_error(load, ending, noise, start, cut):
    sample = SAMPLES[ending].encode()
    for content in (noise, sample[:start] + noise + sample[start + cut :]):
        with contextlib.suppress(InputError):
            assert load(content, ending).command
