"""What a script's #SBATCH lines become. `expected.json` has what the real sbatch made of the same scripts."""

import json
import random
import re
import time
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from bidwire.cli.commands.submit import submit
from bidwire.jobfile.rerun import changed_job
from bidwire.slurm import units
from bidwire.slurm.detect import is_script
from bidwire.slurm.exported import as_secret, callers_environment
from bidwire.slurm.needs import Cluster
from bidwire.slurm.runtime.arguments import Option
from bidwire.slurm.runtime.file_names import file_name
from bidwire.slurm.runtime.lists import array_indices, hosts_in
from bidwire.slurm.runtime.options import SBATCH
from bidwire.slurm.runtime.refusal import Refusal
from bidwire.slurm.runtime.task_variables import follow_resources
from bidwire.slurm.script import Script
from bidwire.slurm.script_job import ScriptJob, as_input_errors, from_command
from bidwire_shared.errors import InputError
from bidwire_shared.protocol.node_views import Amounts, GpuView, NodeView
from tests.bidwire.slurm.record import CALLERS, VARIABLES

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "expected.json").read_text())


def node(name, cpus=64, gpus=(), pool="main", **labels):
    total = Amounts(cpus * 1000, 2_000_000 << 20, 0, len(gpus) * 1000)
    cards = [GpuView(str(at), model, 0, 1000, None) for at, model in enumerate(gpus)]
    labels |= {"name": name, "pool": pool}
    return NodeView(name, name, "ready", True, pool, "", labels, total, total, 0, cards, 0, {})


CARDS = ["A100"] * 4 + ["L40S", "GTX"] * 2
AS_SLURM_HAD = Cluster([node(f"n{at}", gpus=CARDS, disk="ssd") for at in range(1, 5)], ["main"])
MIXED = Cluster(
    [node("a", 8), node("b", 8, disk="ssd"), node("big", 32, ["NVIDIA A100"] * 2, pool="gpu")],
    ["main", "gpu"],
)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def made_of(lines, cluster=MIXED, argv=(), notes=None):
    with as_input_errors():
        script = Script(f"#!/bin/sh\n#SBATCH {lines}\ntrue\n".encode(), "job.sh")
        warn = [].append if notes is None else notes.append
        return ScriptJob(script, (), SBATCH.read_argv(list(argv))[0], {}, warn).preview(cluster)


def dry_run(*words):
    result = CliRunner().invoke(submit, ["--dry-run", *words], catch_exceptions=False)
    return json.loads(result.stdout), result.stderr


@pytest.mark.parametrize("name", [name for name, its in EXPECTED.items() if its != "refused"])
def test_a_script_means_what_it_does_to_sbatch(name, monkeypatch):
    for variable, value in CALLERS.items():
        monkeypatch.setenv(variable, value)
    job = from_command([str(HERE / "scripts" / name)], {}, [].append)
    spec = job.preview(AS_SLURM_HAD)
    indices = list(array_indices(text)) if (text := spec.env.get("BIDWIRE_SLURM_ARRAY")) else []
    env = spec.env | {"SLURM_JOB_ID": "JOB", "SLURM_JOB_USER": "USER", "SLURMD_NODENAME": "localhost"}
    env |= {"SLURM_NODEID": "0", "SLURM_PROCID": "0", "SLURM_ARRAY_JOB_ID": "ARRAY" if indices[1:] else "JOB"}
    env |= {"SLURM_ARRAY_TASK_ID": str(indices[0])} if indices else {}

    def file_of(stream):
        pattern = env.get(f"BIDWIRE_SLURM_{stream}", env["BIDWIRE_SLURM_OUTPUT"])
        return str(Path(spec.workdir, file_name(pattern, env)).relative_to(Path.cwd()))

    exported = callers_environment(job.options.get("export"))
    assert EXPECTED[name] == {
        "time_limit": units.write_duration(spec.timeout_s) if spec.timeout_s else "UNLIMITED",
        "nodes": spec.nodes,
        "cpus": spec.resources.cpu_milli / 1000,
        "gpus": spec.resources.gpu_milli / 1000,
        "gpu_model": "".join(spec.resources.gpu_models),
        "indices": indices,
        "throttle": spec.max_running or 0,
        "requeue": spec.on_lost == "retry",
        "nice": -spec.priority,
        "stdout": file_of("OUTPUT"),
        "stderr": file_of("ERROR"),
        "variables": {each: env[f"SLURM_{each}"] for each in VARIABLES if f"SLURM_{each}" in env},
        "exported": {each: exported[each] for each in (*CALLERS, "SET") if each in exported},
    }
    told, real = EXPECTED[name]["variables"], EXPECTED[name]
    each = {"MEM_PER_NODE": 1, "MEM_PER_CPU": real["cpus"], "MEM_PER_GPU": real["gpus"]}
    assert spec.resources.memory_bytes == sum(int(told.get(key, 0)) * n for key, n in each.items()) << 20
    assert spec.count == max(len(indices), 1)


@pytest.mark.parametrize("name", [name for name, its in EXPECTED.items() if its == "refused"])
def test_what_sbatch_refuses_is_refused_with_its_line(name):
    with pytest.raises(InputError, match=f"{name}, line 2: "):
        from_command([str(HERE / "scripts" / name)], {}, [].append)


def test_every_script_has_been_compared():
    assert sorted(EXPECTED) == sorted(path.name for path in (HERE / "scripts").iterdir())
    assert sum(its != "refused" for its in EXPECTED.values()) >= 30


@pytest.mark.parametrize(
    "line",
    [
        *("--container=/images/a", "--uid=ada", "--gres=fpga:1", "--gres=gpu:a100:1,gpu:t4:1", "hetjob"),
        *("--dependency=afternotok:5", "--dependency=afterok:5?afterok:6", "--dependency=afterok:$FIRST"),
        *("-C '[a*2&b*2]'", "--signal=NOPE@5", "--distribution=plane=2", "-N2 -n8 --ntasks-per-node=2"),
        *("--array=0-9999999", "--begin=someday", "--open-mode=both", "-N 999", "\u2013time=5"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_line(line):
    with pytest.raises(InputError, match=r"^job.sh, line 2: "):
        made_of(line)


def test_options_that_change_nothing_are_named_in_one_line():
    made_of("-A lab --qos=low --mail-type=END -p elsewhere\necho\n#SBATCH -c 2", notes=(notes := []))
    assert notes == [
        "job.sh, line 4: #SBATCH after the first command is a comment, so it changes nothing",
        "--account, --qos, --mail-type, --partition (no pool is named elsewhere) change nothing here",
    ]


@pytest.mark.parametrize(
    ("line", "select"),
    [
        ("-p gpu,elsewhere", "pool=gpu"),
        ("-C ssd", "name=b"),
        ("-C 'a100|ssd'", "name in (b, big)"),
        ("-C unknown", "unknown"),
        ("-w a -x n[1-2]", "name=a, name notin (n1, n2)"),
    ],
)
def test_nodes_are_chosen_by_pools_labels_and_gpu_models(line, select):
    assert made_of(line).select == select


@pytest.mark.parametrize(
    ("line", "nodes", "cpus", "gpus"),
    [
        ("-n 32", 1, 32, 0),
        ("-n 16 -p main", 2, 8, 0),
        ("--exclusive", 1, 8, 0),
        ("--exclusive -G1", 1, 32, 2),
    ],
)
def test_a_job_takes_as_many_nodes_as_it_needs_here(line, nodes, cpus, gpus):
    spec = made_of(line)
    assert (spec.nodes, spec.resources.cpu_milli, spec.resources.gpu_count) == (nodes, cpus * 1000, gpus)


def test_variables_override_the_script_and_the_command_line_overrides_them(monkeypatch):
    monkeypatch.setenv("SBATCH_TIMELIMIT", "2")
    monkeypatch.setenv("SBATCH_JOB_NAME", "variable")
    spec = made_of("-t 1 -J script --mem=1G -c 2", argv=["-J", "typed", "--mem-per-cpu=1M"])
    assert (spec.timeout_s, spec.name, spec.resources.memory_bytes) == (120, "typed", 2 << 20)


def test_a_dry_run_shows_the_job_with_flags_on_top_and_no_secret(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_hidden")
    Path("job.sh").write_text(
        "#!/bin/sh\n#SBATCH -a 0-3 --gres=gpu:a100:2 -c 8 -t 9 --export=ALL,KEY=hf_too\n"
    )
    job, _ = dry_run("job.sh", "--count", "x")
    assert (job["count"], job["resources"]["gpu"], job["command"][1:]) == (4, 2, ["--count", "x"])
    assert "hf_" not in json.dumps(job)
    job, _ = dry_run("--gpu", "0", "--cpu", "1", "--timeout", "none", "--count", "2", "job.sh")
    assert (job["count"], job.keys() & {"resources", "timeout"}) == (2, set())
    assert "count only if it is the first word" in dry_run("bash", "job.sh")[1]


@pytest.mark.parametrize(
    "change", [lambda text: text.replace("\n", "\r\n"), "\ufeff{}".format], ids=["crlf", "bom"]
)
def test_a_script_from_windows_means_the_same(change):
    text = (HERE / "scripts" / "one-gpu.sh").read_text()
    Path("job.sh").write_text(text)
    plain = dry_run("job.sh")
    Path("job.sh").write_bytes(change(text).encode())
    assert dry_run("job.sh") == plain


@pytest.mark.parametrize(
    "text", ['#!/usr/bin/env python\nTEXT = """\n#SBATCH -c 2\n"""', "#!/bin/sh\nsbatch <<E\n#SBATCH -c 2\nE"]
)
def test_a_program_that_writes_scripts_is_not_one(text):
    Path("writer").write_text(text)
    assert not is_script("writer")


def test_bidwires_credentials_and_the_callers_own_job_stay_behind(monkeypatch):
    behind = {
        "BIDWIRE_TOKEN": "t",
        "BIDWIRE_URL": "nats://a:b@c",
        "SLURM_NTASKS": "9",
        "CUDA_VISIBLE_DEVICES": "3",
    }
    for name, value in (behind | {"HF_TOKEN": "h"}).items():
        monkeypatch.setenv(name, value)
    assert callers_environment(None).keys() & {*behind, "HF_TOKEN"} == {"HF_TOKEN"}


def test_an_environment_above_the_limit_is_refused_with_its_largest_variable():
    with pytest.raises(InputError, match="unset NOISE"):
        as_secret({"PATH": "/bin", "NOISE": random.Random(0).randbytes(60_000).hex()})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2030-01-20T12:34:56", "2030-01-20 12:34:56"),
        ("01/20/30-4pm", "2030-01-20 16:00:00"),
        ("012030", "2030-01-20 00:00:00"),
        ("noon", "12:00:00"),
        ("16:05", "16:05:00"),
    ],
)
def test_moments(text, expected):
    found = units.moment(Option("begin", text))
    assert str(found).endswith(expected)
    assert found > datetime.now() - timedelta(seconds=5)


def test_a_delay_counts_from_now():
    assert made_of("--begin=now+2hours").start_at == pytest.approx(time.time() + 7200, abs=60)


def test_lists_of_hosts():
    assert hosts_in("gpu[08-10,3]x[1-2],head")[::4] == ["gpu08x1", "gpu10x1", "head"]
    with pytest.raises(Refusal):
        hosts_in("a[1-60000]b[1-60000]")


@given(
    st.lists(
        st.tuples(st.sampled_from(sorted(SBATCH.takes)), st.text("019-:,%[]@|(=\\'gpuB é\0", max_size=9)),
        max_size=3,
    )
)
def test_any_options_give_a_job_or_a_refusal(options):
    try:
        made_of(" ".join(f"--{name}={value}" for name, value in options))
    except InputError as error:
        assert re.search(r"\w", error.message)


def test_braces_stay_text_under_sbatch_and_in_its_rerun_and_are_placeholders_under_run():
    Path("job.sh").write_text(text := "#!/bin/sh\n#SBATCH -a 1-3 -J {{index}}\ntrue\n")
    notes, arguments = [], ("{{index}}", "{{x}}")
    spec = ScriptJob(Script(text.encode(), "job.sh"), arguments, [], {}, notes.append).spec(MIXED, None)
    for job in spec, changed_job(spec, {"retries": 1}, notes.append):
        assert (job.count, job.matrix, job.command[-2:], notes) == (3, {}, arguments, [])
    Path("job.sh").write_text(text.replace(" -J {{index}}", ""))
    assert from_command(["job.sh", "{{index}}"], {}, notes.append).draft.matrix


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        ((4, 2048, 2), {"CPUS_PER_TASK": "2", "MEM_PER_CPU": "512", "GPUS_PER_TASK": "1"}),
        ((16, 2048, 2), {"CPUS_PER_TASK": "8", "MEM_PER_CPU": "128", "GPUS_PER_TASK": "1"}),
        ((1, 0, 0), {"CPUS_PER_TASK": "1"}),
    ],
)
def test_the_sizes_that_a_script_sees_follow_what_its_job_has(given, sizes, monkeypatch):
    env = made_of("-n2 -c2 --mem-per-cpu=512 --gpus-per-task=1").env | {"SLURM_NNODES": "1"}
    monkeypatch.setenv("BIDWIRE_SLURM_ASKED", env["BIDWIRE_SLURM_ASKED"])
    cpus, mib, gpus = given
    env |= {
        "BIDWIRE_CPUS": str(cpus),
        "BIDWIRE_MEMORY_BYTES": str(mib << 20),
        "SLURM_GPUS_ON_NODE": str(gpus),
    }
    follow_resources(env)
    assert {
        name[6:]: its for name, its in env.items() if re.match("SLURM_(CPUS|MEM|GPUS)_PER", name)
    } == sizes
