"""How use and metrics are shown."""

import csv
import io
from datetime import UTC, datetime

import pytest

from bidwire.cli.commands.nodes import print_nodes
from bidwire.cli.commands.status import print_status
from bidwire.cli.display.sweep_table import print_csv, sorted_tasks
from bidwire.cli.display.use import describe_idle
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import JobSpec
from bidwire_shared.protocol import node_views, views

NOW = datetime(2026, 1, 1, tzinfo=UTC)


def sweep(*tasks):
    attempt = views.AttemptView(1, "a", "succeeded", 0, None, [], NOW, NOW, False)
    return views.JobStatus(
        *("id", "", "ada", "succeeded", {"succeeded": len(tasks)}, NOW, NOW, 1, "batch"),
        reason=None,
        spec=JobSpec(("true",), matrix={"lr": ()}),
        tasks=[
            views.TaskView(index, "succeeded", [attempt], {"lr": lr}, 1, metrics=metrics)
            for index, (lr, metrics) in enumerate(tasks)
        ],
    )


def test_parameters_sort_as_numbers_and_a_misspelt_name_gets_a_hint():
    job = sweep(("10", {"loss": 1}), ("9", {}), ("auto", {"loss": 2}))
    assert [task.index for task in sorted_tasks(job, "lr")] == [1, 0, 2]
    assert [task.index for task in sorted_tasks(job, "-loss")] == [2, 0, 1]
    with pytest.raises(InputError, match="did you mean 'loss'"):
        sorted_tasks(job, "los")


def test_a_metric_takes_no_other_columns_place_and_no_cell_is_a_formula(capsys):
    job = sweep(("=cmd()", {"lr": 1, "STATE": 2}), ("-0.5", {}))
    print_csv(job)
    first, second = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert (first["lr"], first["metric.lr"], second["lr"], second["metric.lr"]) == (
        "'=cmd()",
        "1",
        "-0.5",
        "",
    )
    print_status(job)
    assert capsys.readouterr().out.splitlines()[-2].split()[2:] == [
        "succeeded",
        "a",
        "0",
        "0s",
        "lr==cmd()",
        "1",
        "2",
    ]


def test_those_who_have_left_a_gpu_idle_for_a_minute_are_named(capsys):
    def gpu(owner, idle_s):
        holder = node_views.GpuHolder("j0b", "notebook", owner, 0, 1000, 3.0, 0, idle_s)
        return node_views.GpuView("g", "H100", 0, 0, None, 3.0, 0, [holder])

    amounts, gpus = node_views.Amounts(0, 0, 0, 0), [gpu("bo", 20), gpu("ada", 7200), gpu("cy", None)]
    node = node_views.NodeView("id", "a", "ready", True, "default", "0", {}, amounts, amounts, 3, gpus, 0, {})
    print_nodes([node])
    assert capsys.readouterr().out.splitlines()[-1].split() == [
        "a",
        "GPU",
        "1",
        "1",
        "2h",
        "ada",
        "j0b",
        "notebook",
        "0",
    ]
    assert describe_idle([node]) == "ada 1"
