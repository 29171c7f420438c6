import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

import bidwire
from bidwire.cli.commands.plan import plan
from bidwire.simulator.buying.candidates import read_candidates
from bidwire.simulator.trace import TraceNode
from bidwire_shared.model.resources import Device, Hardware
from bidwire_shared.model.volumes import Volume

FILES = ["--nodes", "nodes.csv", "--jobs", "jobs.csv", "--candidates", "offers.csv"]
HEADER = "sn,cpu_milli,memory_mib,gpu,model"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    """Five jobs of two GPUs come at once and run for an hour, and the one node holds one of them."""
    monkeypatch.chdir(tmp_path)
    Path("nodes.csv").write_text(f"{HEADER}\nold,8000,1024,2,T4\n")
    Path("jobs.csv").write_text(
        "name,cpu_milli,memory_mib,num_gpu,gpu_milli,creation_time,deletion_time\n"
        + "".join(f"j{n},1000,0,2,1000,0,3600\n" for n in range(5))
    )
    Path("offers.csv").write_text(
        f'{HEADER},price\n$x^{{$,8000,1024,2,T4,"1000,10"\nlarge,8000,1024,8,T4,5000\ntiny,8000,1024,1,T4,0.5\n'
    )


def run(*arguments):
    return CliRunner().invoke(plan, arguments, catch_exceptions=False)


def test_json_has_each_candidates_count_and_cost():
    assert json.loads(run(*FILES, "--json").stdout) == [
        {"candidate": "$x^{$", "count": 4, "cost": 4000.4, "unplaceable": []},
        {"candidate": "large", "count": 1, "cost": 5000, "unplaceable": []},
        {"candidate": "tiny", "count": None, "cost": None, "unplaceable": ["j1", "j2", "j3", "j4"]},
    ]


def test_a_terminal_gets_a_table_progress_and_waits_against_cost():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-P", "-m", "bidwire", "plan", *FILES, "--max-wait", "1h", "--plot", "p.svg"]
    shown = b""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ) as ran:
        os.close(theirs)
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
        lines = [" ".join(line.split()).rstrip("█ ") for line in ran.stdout.read().decode().splitlines()]
    os.close(ours)
    assert lines[1:4] == ["$x^{$ 2 2,000.20 0", "large 1 5,000 0", "tiny no number - 3"]
    assert lines[6:] == [
        "0 nothing 2h 4h",
        "1,000.10 1 of $x^{$ 48m 2h",
        "2,000.20 2 of $x^{$ 24m 1h",
        "5,000 1 of large 0s 0s",
    ]
    assert b"3 of 3 candidates done" in shown and b"no number of tiny would help 'j2', 'j3', 'j4'" in shown
    assert {"$x^{$", "Longest wait (hours)"} <= set(ElementTree.parse("p.svg").getroot().itertext())


def test_a_job_that_never_starts_does_not_hide_the_others_waits():
    Path("jobs.csv").write_text(Path("jobs.csv").read_text() + "huge,1000,0,99,1000,0,1\n")
    lines = [" ".join(line.split()).rstrip("█ ") for line in run(*FILES, "--timed").stdout.splitlines()]
    assert lines[5:7] == ["COST ADD NEVER START MEAN WAIT LONGEST WAIT", "0 nothing 1 2h 4h"]


def test_python_needs_no_cluster():
    found = bidwire.plan(nodes="nodes.csv", jobs="jobs.csv", candidates=Path("offers.csv"), max_wait="2h")
    assert found[0] == bidwire.Purchase("$x^{$", 1, 1000.1, [])


def test_new_nodes_of_manifests_get_their_daemons_and_keep_their_taints():
    def node(name, labels="", spec=""):
        status = "{allocatable: {cpu: 4, memory: 1Gi}}"
        metadata = f"{{name: {name}, labels: {{{labels}}}}}"
        return f"{{kind: Node, metadata: {metadata}, spec: {{{spec}}}, status: {status}}}"

    pod = "template: {spec: {containers: [{image: i, resources: {requests: {cpu: 2}}}]}}"
    Path("old.yaml").write_text(node("old"))
    Path("new.yaml").write_text(
        node("new", "price: '7'") + "\n---\n" + node("kept", spec="taints: [{key: k, effect: NoSchedule}]")
    )
    Path("pods.yaml").write_text(
        f"{{kind: DaemonSet, metadata: {{name: d}}, spec: {{{pod}}}}}\n---\n"
        f"{{kind: Deployment, metadata: {{name: web}}, spec: {{replicas: 3, {pod}}}}}"
    )
    assert bidwire.plan(nodes="old.yaml", jobs="pods.yaml", candidates="new.yaml") == [
        bidwire.Purchase("new", 2, 14, []),
        bidwire.Purchase("kept", None, None, ["web-1", "web-2"]),
    ]


def test_what_a_row_leaves_unsaid_is_as_in_the_cluster():
    Path("offers.csv").write_text(
        f"{HEADER},gpu_memory_mib,disk_mib,pool,labels,volumes\nsame,1,1,1,A100\nown,1,1,1,H100,80,9,new,zone=eu,ssd=1TB|shared=2TB\n"
    )
    hardware = Hardware(1, 1, 77, (Device("NVIDIA A100-SXM4", 40),))
    old = TraceNode("old", hardware, {"os": "linux", "pool": "lab", "zone": "us"}, pool="lab")
    same, own = (node for node, _ in read_candidates(Path("offers.csv"), [old]))
    assert (same.hardware.volumes, own.hardware.volumes) == (
        (),
        (Volume("ssd", 10**12), Volume("shared", 2 * 10**12)),
    )
    assert [
        (node.hardware.gpus[0].memory_bytes, node.hardware.disk_bytes, node.pool, node.labels)
        for node in (same, own)
    ] == [
        (40, 77, "lab", {"os": "linux", "pool": "lab"}),
        (80 << 20, 9 << 20, "new", {"os": "linux", "pool": "new", "zone": "eu"}),
    ]


@pytest.mark.parametrize(
    ("price", "message"),
    [("12.000", "as 12000"), ("$5", "no unit"), ('"1,500"', "not a plain"), ("-1", "0 or more")],
)
def test_a_price_that_could_be_misread_is_refused(price, message):
    Path("offers.csv").write_text(f"{HEADER},price\nnew,8000,1024,2,T4,{price}\n")
    with pytest.raises(bidwire.InputError, match=f"line 2, column 6 .*{message}"):
        run(*FILES)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (FILES[2:], "give both --nodes and --jobs, or --history"),
        ([*FILES, "--history", "1d"], "leave the files out"),
        ([*FILES[4:], "--history", "0"], "--history: give a time above 0"),
        ([*FILES, "--max-wait", "soon"], "--max-wait: 'soon' is not a duration"),
        ([*FILES, "--percentile", "nan"], "above 0 and up to 100"),
        ([*FILES, "--order", "fifo"], "add --timed"),
        ([*FILES, "--plot", "gone/p.svg"], "there is no folder gone"),
    ],
)
def test_bad_arguments_are_refused_before_any_replay(arguments, message):
    with pytest.raises(bidwire.InputError, match=message):
        run(*arguments)
