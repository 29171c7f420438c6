"""Jobs with --requirements, on nodes whose uv settings name a private index on loopback."""

import contextlib
import subprocess
import sys
from unittest import mock

import psutil
import pytest
import uv

import bidwire
from tests.cluster import until
from tests.e2e import scene
from tests.package_index import PackageIndex, sdist, source_files, wheel, write_files


@pytest.fixture(scope="module")
def index():
    with contextlib.closing(PackageIndex()) as made:
        made.add(wheel("alpha", needs=["beta"]), wheel("beta"), wheel("gamma"))
        yield made


def start(cluster, index, **nodes):
    config = write_files(cluster.folder / "config", {"uv/uv.toml": 'python-downloads = "never"\n'})
    cluster.env |= {"UV_DEFAULT_INDEX": index.url_with_login, "XDG_CONFIG_HOME": str(config)}
    return scene.start(cluster, **nodes)


@pytest.fixture(scope="module")
def one(module_cluster, index):
    return start(module_cluster, index, n1="--cpu 64")


def listing(cluster, name, text):
    return str(write_files(cluster.work, {f"{name}.txt": text}) / f"{name}.txt")


def output(cluster, requirements, script, *flags, **options):
    return cluster.cli("run", "--requirements", requirements, *flags, "--shell", script, **options).stdout


def environments(cluster):
    return set(cluster.home.glob("nodes/*/environments-1/env.*"))


def test_python_and_the_packages_commands_use_the_environment_on_the_callers_machine(one, index):
    write_files(one.work, {"base.txt": "alpha\n", "pins.txt": "beta==1.0\n", "plain": "here\n"})
    file = listing(one, "both", "-r base.txt\n-c pins.txt  # pinned\n")
    script = "#!/usr/bin/env python\nimport beta; print(beta.VERSION, open('plain').read())"
    assert output(one, file, script).split() == ["1.0", "here"]
    assert one.cli("run", "--requirements", file, "--", "alpha-tool").stdout == "alpha 1.0\n"
    said = output(one, file, f'env; grep -rl {index.password} "$VIRTUAL_ENV"/../..; true')
    assert "VIRTUAL_ENV=" in said
    assert index.password not in said
    assert "environments-1/cache" not in said


def test_fifty_tasks_share_one_build_which_a_cancel_of_its_first_task_does_not_stop(one, index):
    index.add(wheel("slow"))
    file, gate, node = listing(one, "slow", "slow"), index.hold("slow"), one.nodes["n1"]
    builds, threads = node.log.count("building an environment"), psutil.Process(node.process.pid).num_threads
    before = threads()
    first = one.submit("--requirements", file, "--", "true")
    until(lambda: index.times_asked("slow"))
    job = one.submit("--requirements", file, "--count", 50, "--", "slow-tool")
    until(lambda: len(scene.attempts(one, job)) == 50)
    assert scene.look(one, "status", job)["reason"] == "building its environment on n1"
    assert threads() < before + 10
    one.cli("cancel", first)
    scene.finish(one, first)
    gate.set()
    assert scene.finish(one, job) == [("n1", "succeeded")] * 50
    assert output(one, file, "slow-tool") == "slow 1.0\n"
    assert (index.times_asked("slow"), node.log.count("building an environment")) == (1, builds + 1)


def test_a_build_outlasts_the_timeout_and_a_temporary_node_uses_our_cache(index, tmp_path, monkeypatch):
    monkeypatch.setattr("bidwire_node.staging.stager.LEAST_PREPARING_S", 0)
    monkeypatch.setenv("UV_DEFAULT_INDEX", index.url_with_login)
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    index.add(sdist("large", "import time; time.sleep(3.1)"))
    file = write_files(tmp_path, {"requirements.txt": "large"}) / "requirements.txt"
    with bidwire.TemporaryCluster() as made, bidwire.Client(made.address) as client:
        assert client.submit(command=["true"], requirements=file, timeout="3s").wait().state == "succeeded"
    assert any((tmp_path / "cache").rglob("large.py"))


def test_a_failed_build_fails_its_tasks_with_uvs_words_and_is_tried_anew(one, index):
    file, gate = listing(one, "late", "late"), index.hold("late")
    job = one.submit("--requirements", file, "--count", 5, "--", "true")
    until(lambda: index.times_asked("late") and len(scene.attempts(one, job)) == 5)
    gate.set()
    assert scene.finish(one, job) == [("n1", "failed")] * 5
    [error] = {attempt["error"] for attempt in scene.attempts(one, job)}
    assert error.startswith("cannot build the environment: No solution found")
    assert "late was not found" in error.replace("`", "")
    assert index.times_asked("late") == 1
    index.add(wheel("late"))
    assert output(one, file, "late-tool") == "late 1.0\n"


def test_a_builds_own_words_are_shown_without_the_nodes_credentials(one, index):
    index.add(sdist("broken", "raise SystemExit('no compiler near ' + os.environ['UV_DEFAULT_INDEX'])"))
    said = one.cli("run", "--requirements", listing(one, "broken", "broken"), "--", "true", code=125).stderr
    assert "no compiler near http://****@127.0.0.1" in said
    assert index.password not in said


def test_what_a_task_changes_reaches_no_later_task(one):
    file = listing(one, "gamma", "gamma")
    output(one, file, 'echo "VERSION = 0" >> "$(python -c "import gamma; print(gamma.__file__)")"')
    assert output(one, file, "gamma-tool") == "gamma 1.0\n"
    assert output(one, listing(one, "other", "gamma==1.0"), "gamma-tool") == "gamma 1.0\n"


def test_a_project_imports_itself_keeps_to_its_lock_and_an_edit_costs_no_build(one, index):
    index.add(wheel("delta"))
    pyproject = """\
[project]
name = "my-model"
version = "2.0"
readme = "README.md"
requires-python = ">=3.11"
dependencies = ["delta"]
scripts = {train = "model:main"}
[build-system]
requires = []
build-backend = "not_run"
"""
    code = (
        "import delta, importlib.metadata as m\ndef main(): print({}, delta.VERSION, m.version('my-model'))"
    )
    files = {"pyproject.toml": pyproject, "README.md": "", "src/model/__init__.py": code.format(1)}
    project = write_files(one.work / "project", files)
    lock = [uv.find_uv_bin(), "lock", "--no-cache", "--python", sys.executable]
    subprocess.run(lock, cwd=project, env=one.env, check=True)
    with open(project / "uv.lock", "a") as file:
        file.write("# As large as that of a real project.\n" * 10_000)
    index.add(wheel("delta", "2.0"))
    assert output(one, "pyproject.toml", "train", "--upload", ".", cwd=project) == "1 1.0 2.0\n"
    built = environments(one)
    write_files(project, {"src/model/__init__.py": code.format(2)})
    assert output(one, "pyproject.toml", "train", cwd=project) == "2 1.0 2.0\n"
    assert environments(one) <= built


def test_a_list_brings_its_local_wheels_and_packages_and_its_own_project(one):
    name, content = wheel("local", "1.0+cpu")
    files = {
        "requirements.txt": f"-e .[more]\nmy wheels/{name}\n./vendor\n".encode("utf-16"),
        f"my wheels/{name}": content,
        "setup.py": "setup(name='own', install_requires=['beta'], extras_require={'more': ['gamma']})",
        "own/__init__.py": "",
        "scripts/main.py": "import own, local, vendored, beta, gamma; print(local.VERSION, vendored.FOUND)",
    } | {f"vendor/{path}": text for path, text in source_files("vendored", "found['built'] = 1").items()}
    project = write_files(one.work / "research", files)
    said = output(one, "requirements.txt", "python scripts/main.py", "--upload", ".", cwd=project)
    assert said == "1.0+cpu {'built': 1}\n"


def test_a_script_names_its_own_packages_and_python(one):
    block = (
        '# /// script\n# requires-python = "{}"\n# dependencies = ["beta"]\n# ///\nimport beta; beta.main()'
    )
    write_files(one.work, {"tool.py": block.format(">=3.11"), "future.py": block.format(">=3.99")})
    assert output(one, "tool.py", "python tool.py") == "beta 1.0\n"
    said = one.cli("run", "--requirements", "future.py", "--", "true", code=125).stderr
    assert "No interpreter found for Python >=3.99" in said


def test_a_task_that_misses_a_module_is_told_of_the_flag_unless_it_has_it(one):
    command = "--", "python3", "-c", "import not_installed"
    hint = "has no module 'not_installed'. `--requirements FILE`"
    assert hint in one.cli("run", "--name", "bare", *command, code=1).stderr
    assert hint in one.cli("status", "bare").stdout
    assert hint in one.cli("run", *command, code=1, stderr=subprocess.STDOUT).stdout
    file = listing(one, "other", "gamma==1.0")
    assert "--requirements" not in one.cli("run", "--requirements", file, *command, code=1).stderr


def test_a_build_that_is_cancelled_or_killed_leaves_nothing_and_one_in_use_stays(cluster, index):
    start(cluster, index, n1="--cpu 8 --env-cache-size 1KiB")
    held = scene.Held(cluster, "--requirements", listing(cluster, "used", "beta")).started()
    [used] = environments(cluster)
    index.add(wheel("stuck"))
    file, gate = listing(cluster, "stuck", "stuck"), index.hold("stuck")

    def builders():
        return cluster.processes_with("--link-mode=copy")

    job = cluster.submit("--requirements", file, "--", "stuck-tool")
    until(lambda: index.times_asked("stuck") == 1)
    cluster.cli("cancel", job)
    until(lambda: environments(cluster) == {used})
    assert not builders()
    job = cluster.submit("--requirements", file, "--", "stuck-tool")
    until(lambda: index.times_asked("stuck") == 2)
    [orphan] = builders()
    cluster.nodes["n1"].restart()
    until(lambda: scene.is_gone(orphan.pid))
    gate.set()
    assert scene.finish(cluster, job)[-1] == ("n1", "succeeded")
    until(lambda: set(used.parent.iterdir()) == {used}, "the other environments and uv's cache to go")
    assert subprocess.check_output([used / "venv/bin/beta-tool"]) == b"beta 1.0\n"
    held.release()
    until(lambda: not any(used.parent.iterdir()))


def test_a_node_that_cannot_build_is_not_suspended_and_one_that_has_it_wins_after_a_restart(cluster, index):
    start(cluster, index, good="--cpu 8")
    flags = "--requirements", listing(cluster, "beta", "beta")
    with contextlib.closing(PackageIndex()) as empty:
        gate = empty.hold("beta")
        with mock.patch.dict(cluster.env, UV_DEFAULT_INDEX=empty.url_with_login):
            cluster.add_node("bare", "--cpu", 4)
        job = cluster.submit(*flags, "--count", 8, "--", "true")
        # Successes elsewhere are what would speak against the node.
        until(lambda: scene.look(cluster, "status", job)["counts"]["succeeded"] == 4)
        gate.set()
        assert sorted(scene.finish(cluster, job)) == [("bare", "failed")] * 4 + [("good", "succeeded")] * 8
    assert "suspended" not in cluster.requester.log

    cluster.nodes["good"].restart()
    job = cluster.submit(*flags, "--count", 4, "--", "true")
    assert scene.finish(cluster, job) == [("good", "succeeded")] * 4
    until(lambda: "has its environment" in cluster.cli("bids", "--job", job).stdout)
