"""The jobs in examples/ run as they are."""

import json
import re
from pathlib import Path

import pytest

from tests.e2e.scene import look, start
from tests.places import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def cluster(module_cluster):
    return start(module_cluster, a="--cpu 2", b="--cpu 2")


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("hello.yaml", [f"hello from task {index} of 3" for index in range(3)]),
        (
            "each-line/job.toml",
            [
                "Gulliver's Travels has 2 words",
                "Les Misérables has 2 words",
                'The "$(date)" Problem has 3 words',
            ],
        ),
        ("every-node.yaml", ["a runs Linux", "b runs Linux"]),
        ("verified.json", ["4\n30\n100"]),
    ],
)
def test_an_example_prints_what_it_should(cluster, name, lines):
    printed = cluster.cli("run", "-f", EXAMPLES / name).stdout
    assert [line for line in lines if line not in printed] == []


def test_the_sweep_brings_back_six_models(cluster):
    cluster.cli("run", "-f", EXAMPLES / "sweep/job.yaml")
    cluster.cli("get", "sweep", "-o", "results")
    models = [json.loads((cluster.work / f"results/{i}/out/model.json").read_text()) for i in range(6)]
    assert [(m["lr"], m["seed"]) for m in models] == [(lr, seed) for lr in (0.1, 0.01) for seed in (1, 2, 3)]
    assert [m["slope"] for m in models] == pytest.approx([3] * 6, abs=0.2)


def test_the_service_runs_until_it_is_cancelled(cluster):
    def runs(count):
        return cluster.until(lambda: look(cluster, "status", "clock")["counts"]["running"] == count)

    cluster.submit("-f", EXAMPLES / "service.yaml")
    runs(2)
    cluster.cli("scale", "clock", 3)
    runs(3)
    cluster.cli("cancel", "clock")
    runs(0)


def test_each_example_is_listed_and_run():
    jobs = {
        str(path.relative_to(EXAMPLES))
        for path in EXAMPLES.rglob("*")
        if path.suffix in (".yaml", ".json", ".toml") and "autoscale" not in str(path.relative_to(EXAMPLES))
    }
    assert jobs <= set(re.findall(r"\]\((.*?)\)", (EXAMPLES / "README.md").read_text()))
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*example*.py"))
    assert [name for name in jobs if f'"{name}"' not in tests] == []
