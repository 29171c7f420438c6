"""The manual's commands run, its flags exist, and its links lead somewhere."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest

from bidwire.cli import COMMANDS, cli
from tests.cluster import BIDWIRE
from tests.e2e.scene import start
from tests.places import ROOT

PAGES = sorted([ROOT / "README.md", ROOT / "examples" / "README.md", *(ROOT / "docs").rglob("*.md")])


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page, language="sh"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("README.md", ["training with 0.1", "training with 0.01"]),
        ("docs/quickstart.md", ["on head with ", "the sum is 42", "needs 4 GPUs but the node has 2"]),
        ("docs/guides/training.md", ["stopped at step", "timed out after 2s", '{"weights": [']),
        ("docs/guides/sweeps.md", ['"lr": 0.01, "seed": 3', " train.py\n"]),
        pytest.param(
            "docs/guides/interactive.md", ["1 loss.csv", "copy.csv", "1000"], marks=pytest.mark.slow
        ),
        pytest.param(
            "docs/guides/across-nodes.md", ["[rank 1] slope 2.99", "shard-1.json"], marks=pytest.mark.slow
        ),
        pytest.param(
            "docs/guides/slurm.md", ["element 3 of data.csv", "first  COMPLETED"], marks=pytest.mark.slow
        ),
        ("docs/guides/moving.md", ["pytorch/pytorch", "/srv/datasets"]),
    ],
)
def test_a_newcomers_commands_run_as_written(cluster, page, expected):
    shutil.copytree(ROOT / "examples", cluster.work / "examples")
    # The block with `make` is what runs this test.
    script = "".join(block for block in blocks(ROOT / page) if not block.startswith("make "))
    env = cluster.env | {"PATH": f"{Path(BIDWIRE).parent}:{cluster.env['PATH']}"}
    ran = subprocess.run(
        ["sh", "-ec", script], cwd=cluster.work, env=env, capture_output=True, text=True, check=False
    )
    assert ran.returncode == 0, ran.stderr
    assert [words for words in expected if words not in ran.stdout] == []
    cluster.until(lambda: not cluster.processes(), "every process to end")


def test_the_python_guides_programs_run_as_written(cluster):
    start(cluster, a="--cpu 2")
    shutil.copytree(ROOT / "examples", cluster.work / "examples")
    # The first has a cluster of its own, and the client's tests run it.
    programs = blocks(ROOT / "docs/guides/python.md", "python")[1:]
    printed = subprocess.check_output(
        [sys.executable, "-c", "".join(programs)], cwd=cluster.work, env=cluster.env, text=True
    )
    assert "total: 374250\n42\n" in printed
    assert "best: {'lr': " in printed
    assert "task 1: lr=0.01 seed=1" in printed


def flags_of(command):
    if isinstance(command, click.Group):
        return {flag for inner in command.commands.values() for flag in flags_of(inner)}
    return {"--help"} | {flag for option in command.params for flag in option.opts + option.secondary_opts}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_commands_and_flags_in_the_manual_exist(page):
    text = page.read_text().replace("\\\n", " ")
    for name, rest in re.findall(
        r"(?:^|`|[|$] +)bidwire ([a-z][a-z-]*)((?:(?! -- | \\?\| | && )[^`#\n])*)", text, re.M
    ):
        assert name in COMMANDS
        known = flags_of(cli.get_command(click.Context(cli), name))
        assert set(re.findall(r" (--[a-z][a-z0-9-]*)", rest)) <= known, (name, rest)


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    return {
        re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
        for title in re.findall(r"^#+ (.*)", prose, re.M)
    }


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [
        name for name in map(name_of, PAGES) if name.startswith("docs") and f"({name})" not in readme
    ] == []
