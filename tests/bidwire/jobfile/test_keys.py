"""The keys for sweeps, files, engines and pools mean the same in a file, as flags and in Python."""

import io
import json
import shlex
import sys
from types import SimpleNamespace

import pytest
import yaml
from click.testing import CliRunner
from msgspec.structs import replace

from bidwire.cli.commands.submit import submit
from bidwire.jobfile import load_job, make_job
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import Input, JobSpec, Mount, PoolShare, Verify
from tests.bidwire.cli.test_job_flags import job

pytestmark = pytest.mark.filterwarnings("ignore:.*stands nowhere")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "src").mkdir()
    (tmp_path / "a.wasm").touch()
    (tmp_path / "list.txt").write_text("a b\nc\n")
    return tmp_path


def saved(path, **fields):
    path.write_text(yaml.safe_dump(fields, sort_keys=False))
    return path


def inputs(*pairs):
    return {"inputs": tuple(Input(*pair) for pair in pairs)}


FORMS = [
    (
        "--after-any a --at 2031-03-01T13:30Z --cron 'TZ=UTC @daily'",
        {"after_any": ["a"], "at": "2031-03-01T13:30Z", "cron": "TZ=UTC @daily"},
        {"after_any": ("a",), "start_at": 1930138200, "cron": "CRON_TZ=UTC @daily"},
    ),
    (
        "--checkpoint ckpt --checkpoint-every 1h",
        {"checkpoint": "ckpt", "checkpoint_every": "1h"},
        {"checkpoint": "ckpt", "checkpoint_every_s": 3600, "kill_grace_s": 300},
    ),
    (
        "--secret HF_TOKEN --secret A,B",
        {"secrets": ["HF_TOKEN", "A", "B"]},
        {"secrets": ("HF_TOKEN", "A", "B")},
    ),
    (
        "--stdin --tty --idle-timeout 2h",
        {"stdin": True, "tty": True, "idle_timeout": "2h"},
        {"stdin": True, "tty": True, "idle_timeout_s": 7200},
    ),
    ("--requeue-on 75", {"requeue_on": 75}, {"requeue_on": 75}),
    ("--notify https://h.example/a", {"notify": "https://h.example/a"}, {"notify": "https://h.example/a"}),
    ("--nodes 4", {"nodes": 4}, {"nodes": 4}),
    ("--only-rank-0", {"only_rank_0": True}, {"only_rank_0": True}),
    ("--no-only-rank-0", {"only_rank_0": False}, {"only_rank_0": False}),
    ("--preemptible", {"preemptible": True}, {"preemptible": True}),
    ("--no-preemptible", {"preemptible": False}, {"preemptible": False}),
    ("--stop-signal INT", {"stop_signal": "INT"}, {"stop_signal": "INT"}),
    (
        "--image a --mount /data:/in:ro",
        {"image": "a", "mounts": ["/data:/in:ro"]},
        {"image": "a", "engine": "container", "mounts": (Mount("/data", "/in", True),)},
    ),
    ("--type daemon", {"type": "daemon"}, {"type": "daemon"}),
    (
        r"--matrix 'lr=0.10, 1e-3' --matrix 'size=1\,2' --max-running 1",
        {"matrix": {"lr": ["0.10", "1e-3"], "size": ["1,2"]}, "max_running": 1},
        {"matrix": {"lr": ("0.10", "1e-3"), "size": ("1,2",)}, "count": 2, "max_running": 1},
    ),
    (
        "--each-line list.txt --matrix n=1,2",
        {"matrix": {"n": [1, 2]}, "each_line": "list.txt"},
        {"matrix": {"n": ("1", "2"), "item": ("a b", "c")}, "count": 4},
    ),
    (
        "--image python:3 --entrypoint env --entrypoint -i --workdir /app",
        {"image": "python:3", "entrypoint": ["env", "-i"], "workdir": "/app"},
        {"engine": "container", "image": "python:3", "entrypoint": ("env", "-i"), "workdir": "/app"},
    ),
    (
        "--module a.wasm",
        {"module": "a.wasm"},
        {"engine": "wasm", "module": "a.wasm"} | inputs(("upload:HERE/a.wasm", "a.wasm")),
    ),
    (
        "--module https://host/m/b.wasm",
        {"module": "https://host/m/b.wasm"},
        {"engine": "wasm", "module": "b.wasm"} | inputs(("https://host/m/b.wasm", "b.wasm")),
    ),
    (
        "--upload . --upload src/",
        {"upload": [".", "src/"]},
        inputs(("upload:HERE", "."), ("upload:HERE/src", "src")),
    ),
    (
        "--input data=s3://b/set/ --input 'https://h/a%20b.csv?x=1' --input ../up --input note=data:,hi",
        {
            "inputs": [
                {"source": "s3://b/set/", "target": "data"},
                "https://h/a%20b.csv?x=1",
                {"Source": "../up"},
                {"data": "hi", "target": "note"},
            ]
        },
        inputs(
            ("s3://b/set/", "data"),
            ("https://h/a%20b.csv?x=1", "a b.csv"),
            ("file://ABOVE/up", "up"),
            ("", "note", b"hi"),
        ),
    ),
    (
        "--output out/ --output a.txt --publish ./results",
        {"outputs": ["out/", "a.txt"], "publish": "./results"},
        {"outputs": ("out/", "a.txt"), "publish": "file://HERE/results"},
    ),
    ("--verify 3/5", {"verify": {"replicas": 5}}, {"verify": Verify(5, 3)}),
    (
        "--queue-timeout 5m --after a --after b --after a",
        {"queue_timeout": "300s", "after": ["a", "b"]},
        {"queue_timeout_s": 300.0, "after": ("a", "b")},
    ),
    ("--pools auto", {"pools": "Auto"}, {"pools": {}}),
    ("--pools eu,us", {"pools": {"eu": None, "us": {}}}, {"pools": {"eu": PoolShare(), "us": PoolShare()}}),
    (
        "--pools eu=2,us=0",
        {"pools": {"eu": {"weight": 2}, "us": 0}},
        {"pools": {"eu": PoolShare(2), "us": PoolShare(0)}},
    ),
]


@pytest.mark.parametrize(("flags", "fields", "meant"), FORMS, ids=[form[0] for form in FORMS])
def test_flags_keywords_a_file_and_its_dry_run_give_one_job(here, flags, fields, meant):
    def placed(text):
        return text.replace("HERE", str(here)).replace("ABOVE", str(here.parent))

    expected = JobSpec(command=("ls",), **meant)
    expected = replace(
        expected,
        inputs=tuple(replace(item, source=placed(item.source)) for item in expected.inputs),
        publish=placed(expected.publish),
    )
    assert replace(job(*shlex.split(flags), "ls"), origin=None) == expected
    assert replace(make_job(command=["ls"], **fields), origin=None) == expected
    assert replace(load_job(saved(here / "job.yaml", command=["ls"], **fields)), origin=None) == expected
    printed = CliRunner().invoke(submit, ["--dry-run", *shlex.split(flags), "ls"]).stdout
    for name in ("again.json", "again.yaml"):
        (here / "src" / name).write_text(printed)
        assert replace(load_job(here / "src" / name), origin=None) == expected


def test_a_dry_run_is_utf8_in_any_locale():
    result = CliRunner(charset="ascii").invoke(submit, ["--dry-run", "--name", "café\xa0😀", "ls"])
    assert json.loads(result.stdout_bytes)["name"] == "café 😀"


@pytest.mark.parametrize(
    ("content", "command", "warning"),
    [
        ("a\nb c\n", "cat {{item}}", ""),
        ("a\nb \n", "cat {{item}}", "the value 'b ' of {{item}} starts or ends with a space, which is kept"),
        ("a\n", "cat {item}", "{{item}} stands nowhere in the job, so no task gets its value"),
        ("a\n", "cat\xa0{{item}}", "the command has a no-break space, which does not separate words"),
    ],
)
def test_a_likely_slip_is_kept_as_typed_and_warned_of(here, content, command, warning):
    (here / "list.txt").write_text(content)
    result = CliRunner().invoke(submit, ["--dry-run", "--each-line", "list.txt", "--shell", command])
    assert json.loads(result.stdout)["matrix"] == {"item": content.splitlines()}
    assert result.stderr == (f"bidwire: warning: {warning}\n" if warning else "")


def test_a_dry_run_of_odd_text_and_binary_data_reads_back(here):
    fields = {"command": "echo \x1b\x85\u2028\ufeffé😀", "inputs": "a=data:;base64,/wA="}
    spec = load_job(saved(here / "job.yaml", **fields))
    assert spec.inputs[0].data == b"\xff\0"
    (here / "again.yaml").write_text(CliRunner().invoke(submit, ["--dry-run", "-f", "job.yaml"]).stdout)
    assert load_job("again.yaml") == spec


def test_paths_in_a_file_start_at_the_file_and_paths_in_flags_at_the_caller(here):
    (here / "src/own.txt").write_text("x")
    saved(here / "src/job.yaml", command="ls", upload=".", inputs="data", each_line="own.txt")
    spec = job("-f", "src/job.yaml", "--publish", "./out")
    assert spec.inputs == (Input(f"upload:{here}/src"), Input(f"file://{here}/src/data", "data"))
    assert (spec.matrix, spec.publish) == ({"item": ("x",)}, f"file://{here}/out")


def test_an_upload_keeps_its_place_below_the_folder_and_only_its_name_from_elsewhere(here, monkeypatch):
    (here / "src/lib").mkdir()
    assert job("--upload", "src/lib/", "ls").inputs == (Input(f"upload:{here}/src/lib", "src/lib"),)
    monkeypatch.chdir(here / "src/lib")
    assert job("--upload", "../../a.wasm", "ls").inputs == (Input(f"upload:{here}/a.wasm", "a.wasm"),)


def test_flags_and_keywords_merge_with_a_files_maps_and_replace_its_lists(here):
    file = saved(
        here / "job.yaml",
        command="ls",
        matrix={"a": [1, 2], "b": [1, 2]},
        resources={"memory": "1G"},
        outputs=["x"],
        after=["x"],
        verify="2/3",
        pools={"eu": {"weight": 1, "max": 9}},
    )
    flags = "--matrix b=3 --cpu 2 --output y --after y --verify none --pools eu=5,us=1"
    spec = job("-f", str(file), *flags.split())
    assert (spec.matrix, spec.count) == ({"a": ("1", "2"), "b": ("3",)}, 2)
    assert (spec.outputs, spec.after, spec.verify) == (("y",), ("y",), None)
    assert spec.pools == {"eu": PoolShare(5, max=9), "us": PoolShare(1)}
    assert (spec.resources.cpu_milli, spec.resources.memory_bytes) == (2000, 10**9)
    handle = SimpleNamespace(id="y")
    keywords = {"outputs": "y", "after": handle, "verify": "none", "pools": {"eu": 5, "us": 1}}
    assert make_job(file, matrix={"b": range(3, 4)}, cpu=2, **keywords) == spec
    assert job("-f", str(file), "--pools", "auto").pools == {}


def test_a_sweep_sets_the_count_of_a_file_and_says_so(here):
    said = []
    spec = load_job(
        saved(here / "job.yaml", command="ls {{a}}", count=9, matrix={"a": [1, 2]}), warn=said.append
    )
    assert (spec.count, said) == (2, [f"{here}/job.yaml: count is 9, but the sweep sets it to 2"])


@pytest.mark.parametrize(
    ("flags", "starts_here"),
    [("", True), ("--output a", True), ("--upload .", False), ("--verify 2/3", False), ("--image a", False)],
)
def test_only_a_job_with_no_folder_of_its_own_starts_at_the_caller(flags, starts_here):
    origin = job(*flags.split(), "ls").origin
    assert bool(origin and origin.folder) == starts_here


@pytest.mark.parametrize(
    "content",
    [
        b"a b\n-c\n",
        b"a b\n-c",
        b"a b\r\n-c\r\n",
        b"a b\r-c\r",
        b"\xef\xbb\xbfa b\n-c\n",
        b"\na b\n \n\n-c\n\n",
    ],
)
def test_a_list_gives_the_same_items_however_it_was_saved(here, content, monkeypatch):
    (here / "list.txt").write_bytes(content)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    for path in ("list.txt", "-"):
        assert job("--each-line", path, "ls").matrix == {"item": ("a b", "-c")}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n \n", "the list is empty"),
        (b"a\0b\0", "NUL"),
        ("a\n".encode("utf-16"), "save the file as UTF-8"),
        (b"a\ncaf\xe9\n", "line 2 is not UTF-8"),
        (b"a\n" * 1_000_001, "limit of 1,000,000"),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_a_bad_list_is_refused_with_its_name(here, content, message):
    (here / "list.txt").write_bytes(content)
    with pytest.raises(InputError, match=f"--each-line: list.txt: .*{message}"):
        job("--each-line", "list.txt", "ls")


def test_a_list_of_addresses_or_full_paths_can_be_the_source_of_an_input():
    for values, source in ((["s3://b/1"], "s3://{{a}}"), (["/1"], "file://{{a}}")):
        assert make_job(command="ls", matrix={"a": values}, inputs="in={{a}}").inputs == (
            Input(source, "in"),
        )
    with pytest.raises(InputError, match="all must start with s3://"):
        make_job(command="ls", matrix={"a": ["s3://b/1", "https://h/2"]}, inputs="in={{a}}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--type daemon --count 1", "cannot have count"),
        ("--count 3 --matrix a=1,2", "the sweep makes it 2: leave count out"),
        ("--matrix a", "--matrix: 'a' has no values"),
        ("--matrix a=1 --matrix a=2", "given twice"),
        ("--matrix item=1 --each-line list.txt", "both give {{item}}"),
        ("--each-line absent", "absent: cannot read"),
        ("--engine docker", "write container"),
        ("--module absent.wasm", "is not a file here"),
        ("--upload absent", "cannot upload 'absent': there is no"),
        ("--upload s3://b/k", "--input"),
        ("--input https://host", "needs a target"),
        ("--input a=data:;base64,?", "not base64"),
        ("--verify 3", "--verify: cannot read '3': write 2/3"),
        ("--verify 1/3", "--verify: agree: 1 is too small"),
        ("--pools eu=a", "--pools: eu: weight: 'a' is not a whole number"),
        ("--pools eu,eu", "given twice"),
    ],
)
def test_a_bad_flag_is_refused_with_the_fix(flags, message):
    with pytest.raises(InputError, match=message):
        job(*flags.split(), "ls")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"inputs": [{"sorce": "a"}]}, "inputs: unknown key 'sorce': did you mean 'source'"),
        ({"inputs": [{"source": "https://h/a", "sha256": "abc"}]}, "64 hexadecimal digits"),
        ({"verify": {"replica": 3}}, "did you mean 'replicas'"),
        ({"pools": {"eu": {"wieght": 1}}}, "pools: eu: unknown key 'wieght': did you mean 'weight'"),
        ({"matrix": {"lr": "0.1, 0.2"}}, "could be one value or several"),
        ({"depends_on": "a"}, "did you mean 'after'"),
        ({"tasks": 4}, "did you mean 'count'"),
        ({"mem": "1G"}, "did you mean 'memory' under 'resources'"),
        ({"shell": True}, "one string runs through sh -c"),
        ({"max-running": 1}, "did you mean 'max_running'"),
    ],
)
def test_a_bad_key_at_any_depth_is_refused_with_the_fix(here, fields, message):
    (here / "job.json").write_text(json.dumps({"command": "ls"} | fields))
    with pytest.raises(InputError, match=f"job.json: .*{message}"):
        load_job("job.json")


@pytest.mark.parametrize(
    ("flags", "warned"),
    [
        (["--output", "loss"], True),
        (["--output", "loss", "--upload", "src", "--workdir", "/data"], True),
        (["--output", "loss-{{lr}}"], False),
        (["--output", "loss", "--upload", "src"], False),
    ],
)
def test_tasks_that_would_write_one_output_in_one_folder_are_warned_of(flags, warned):
    result = CliRunner().invoke(submit, ["--dry-run", "--matrix", "lr=1,2", *flags, "--", "train", "{{lr}}"])
    assert result.exit_code == 0
    assert ("the output 'loss' run one at a time" in result.stderr) == warned


@pytest.mark.parametrize(("typed", "meant"), [("gpus", "gpu"), ("mem", "memory")])
def test_a_keyword_that_is_nearly_a_resource_is_told_the_keyword(typed, meant):
    with pytest.raises(InputError, match=f"^unknown keyword '{typed}': did you mean '{meant}'.$"):
        make_job(command="ls", **{typed: 1})
