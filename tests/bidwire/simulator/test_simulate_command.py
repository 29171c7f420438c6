import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from xml.etree import ElementTree

import pytest

from bidwire_shared.pricing.fragmentation import CLASSES

COMMAND = [sys.executable, "-P", "-m", "bidwire", "simulate"]
FILES = ["--nodes", "nodes.csv", "--jobs", "jobs.csv"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nodes.csv").write_text("sn,cpu_milli,memory_mib,gpu,model\nn,8000,1024,2,T4\n")
    (tmp_path / "jobs.csv").write_text(
        "name,cpu_milli,memory_mib,num_gpu,gpu_milli\npair,1000,0,2,1000\nlate,1000,0,1,500\n=1+1,1000,0,0,0\n"
    )
    return tmp_path


def simulate(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, check=False)


def test_json_and_placements_give_each_jobs_fate(folder):
    done = simulate(*FILES, "--json", "--placements", "out.csv")
    figures = {"allocation_at_100": 100, "allocation_final": 100, "placed": 2, "rejected": 1}
    assert json.loads(done.stdout) == [
        {"policy": "auto", **figures, "fragmentation": dict.fromkeys(CLASSES, 0)}
    ]
    assert (folder / "out.csv").read_text() == "name,node,gpus\npair,n,0|1\nlate,,\n'=1+1,n,\n"
    assert done.stderr == ""


def test_the_sample_compares_policies_side_by_side_and_plots_them(folder):
    options = "--sample --inflate 1.3 --policy auto --policy FGD --plot p.svg --placements out.csv"
    lines = simulate(*options.split()).stdout.splitlines()
    assert lines[0].split() == ["POLICY", "auto", "fgd"]
    assert [line.split()[0] for line in lines[-7:]] == list(CLASSES)
    assert {"auto", "fgd"} <= set(ElementTree.parse(folder / "p.svg").getroot().itertext())
    assert sorted(path.name for path in folder.glob("out*")) == ["out-auto.csv", "out-fgd.csv"]


def test_a_timed_run_reports_waits():
    assert "95th percentile wait" in simulate("--sample", "--timed", "--policy", "best-fit").stdout


def test_a_terminal_shows_progress():
    ours, theirs = pty.openpty()
    shown = b""
    with subprocess.Popen(
        [*COMMAND, *FILES], stdout=subprocess.DEVNULL, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ):
        os.close(theirs)
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert ("━" * 20).encode() in shown and b" auto" in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--nodes", "nodes.csv"], "give both --nodes and --jobs"),
        (["--nodes", "gone.csv", "--jobs", "jobs.csv"], "gone.csv: cannot read"),
        ([*FILES, "--policy", "tight"], "'best-fit'"),
        ([*FILES, "--inflate", "nan"], "give a ratio above 0"),
        ([*FILES, "--inflate", "1e9"], "limit of 1,000,000 jobs"),
        ([*FILES, "--inflate", "1.3", "--timed"], "choose one"),
        ([*FILES, "--timed"], "no column creation_time"),
        ([*FILES, "--timeouts"], "add --timed"),
        ([*FILES, "--timed", "--reserve-after", "soon"], "takes a duration or never"),
        ([*FILES, "--placements", "jobs.csv"], "is an input of this run"),
        ([*FILES, "--placements", "gone/out.csv"], "there is no folder gone"),
        ([*FILES, "--plot", "out.doc"], ".svg"),
    ],
)
def test_bad_arguments_get_one_message_and_exit_with_2(arguments, message):
    done = simulate(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr and len(done.stderr.splitlines()) == 1


def test_jobs_that_no_node_could_take_are_pointed_out(folder):
    (folder / "jobs.csv").write_text(
        "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\nfits,0,0,2,1000,\nlate,0,0,1,500,\nzoë,0,0,1,500,A10\n"
    )
    done = simulate(*FILES, "--json")
    assert json.loads(done.stdout)[0]["rejected"] == 2
    assert done.stderr == "bidwire: no node is large enough, or has the GPU model, for 1 job, such as 'zoë'\n"
