import os
import pwd
import sys
from pathlib import Path

import pytest

from bidwire_node.engines import login
from bidwire_node.engines.launch import Launcher
from bidwire_node.events import Launch
from bidwire_node.hardware.inventory import HardwareInventory
from bidwire_node.keeper.protocol import Identity
from bidwire_node.settings import NodeSettings
from bidwire_shared.model.job import JobSpec, Origin
from bidwire_shared.model.resources import Device, Resources
from bidwire_shared.protocol.messages import Grant
from bidwire_shared.runtime.host_id import machine_id
from bidwire_shared.wire import encode


def launcher(state_dir, **settings):
    settings = NodeSettings(name="n", state_dir=state_dir, gpus=(Device("T4"),) * 3, **settings)
    return Launcher(settings, HardwareInventory(settings).info)


def order(launcher, shares=(), **spec):
    return launcher.spawn_order(
        Launch(5, "job", JobSpec(**{"command": ("true",)} | spec), Grant(3, 1, shares))
    )


def test_an_order_carries_the_jobs_command_and_limits(tmp_path):
    need = Resources(500, 10, 20, 250)
    spawn = order(
        launcher(tmp_path, max_log_bytes=9), ((1, 250),), resources=need, timeout_s=7, kill_grace_s=2
    )
    assert spawn.identity == Identity("job", 3, 1, 500, 10, 20, ((1, 250),), fresh_folder=True)
    assert (spawn.seq, spawn.argv, spawn.cwd, spawn.user) == (5, ("true",), None, None)
    assert (spawn.timeout_s, spawn.kill_grace_s, spawn.memory_bytes, spawn.max_log_bytes) == (7, 2, 10, 9)
    assert order(launcher(tmp_path), command=("a | b",), shell=True).argv == ("/bin/sh", "-c", "a | b")


def test_a_task_sees_a_small_environment_that_its_job_cannot_falsify(tmp_path, monkeypatch):
    monkeypatch.setenv("AGENT_SECRET", "x")
    monkeypatch.setenv("PATH", "/bin:/odd\udcff")
    env = {"LR": "1", "LANG": "de_DE", "CUDA_VISIBLE_DEVICES": "0", "BIDWIRE_NODE": "other"}
    spawn = order(launcher(tmp_path), env=env, count=10)
    assert encode(spawn)
    assert "AGENT_SECRET" not in spawn.env
    assert spawn.env["USER"] == spawn.env["LOGNAME"] == pwd.getpwuid(os.geteuid()).pw_name
    assert spawn.env == spawn.env | {
        "PWD": f"{tmp_path}/work/5",
        "BIDWIRE_CPUS": "1",
        "BIDWIRE_PYTHON": sys.executable,
        "LR": "1",
        "LANG": "de_DE",
        "BIDWIRE_JOB_ID": "job",
        "BIDWIRE_TASK_INDEX": "3",
        "BIDWIRE_TASK_COUNT": "10",
        "BIDWIRE_ATTEMPT": "1",
        "BIDWIRE_NODE": "n",
        "CUDA_VISIBLE_DEVICES": "",
    }


def test_a_task_sees_the_ids_of_its_own_gpus(tmp_path):
    settings = NodeSettings(name="n", state_dir=tmp_path, gpus=(Device("T4"),) * 3)
    info = HardwareInventory(settings).info
    spawn = order(Launcher(settings, info), ((0, 1000), (2, 1000)))
    assert spawn.env["BIDWIRE_GPU_IDS"] == (ids := f"{info.gpu_ids[0]},{info.gpu_ids[2]}")
    # On a machine with a real card, a number could lead to that.
    assert spawn.env["CUDA_VISIBLE_DEVICES"] == ("0,2" if info.cuda_indices else ids)


@pytest.mark.parametrize(
    ("here", "folder", "used"),
    [
        (True, "own", True),
        (True, "gone", False),
        (False, "own", False),
        (False, "shared", True),
        (False, "shared/project", True),
        (False, "shared-not", False),
        (False, "shared/../own", False),
    ],
)
def test_a_task_starts_in_the_callers_folder_only_where_it_is_the_same(tmp_path, here, folder, used):
    for name in ("own", "shared/project", "shared-not"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "link").symlink_to("shared")
    origin = Origin(machine_id() if here else "elsewhere", f"{tmp_path}/{folder}", "/callers/bin")
    spawn = order(launcher(tmp_path, shared_paths=(tmp_path / "link",)), origin=origin)
    assert spawn.cwd == (origin.folder if used else None)
    assert (spawn.env["PATH"] == "/callers/bin") == (used or here)
    assert spawn.identity.fresh_folder != used


def test_a_workdir_comes_before_the_callers_folder(tmp_path):
    spawn = order(launcher(tmp_path), workdir="/data", origin=Origin(machine_id(), str(tmp_path)))
    assert (spawn.cwd, spawn.identity.fresh_folder) == ("/data", False)


def test_running_tasks_as_root_is_warned_of_once(tmp_path, monkeypatch, warnings_said):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    order(launcher(tmp_path))
    assert len(warnings_said) == 1
    assert "--run-as" in warnings_said[0]


def test_another_user_gets_its_own_home_and_a_closed_folder_is_named(tmp_path, monkeypatch, warnings_said):
    monkeypatch.setenv("PATH", "/agents/bin")
    tmp_path.chmod(0o700)
    spawn = order(launcher(tmp_path, run_as="nobody"))
    assert (spawn.user, spawn.env["HOME"]) == ("nobody", pwd.getpwnam("nobody").pw_dir)
    assert "/agents/bin" not in spawn.env["PATH"]
    assert len(warnings_said) == 1
    assert "cannot pass through" in warnings_said[0]


@pytest.mark.parametrize("here", [True, False])
def test_a_task_in_a_fresh_folder_has_the_callers_path_only_on_the_callers_machine(tmp_path, here):
    origin = Origin(machine_id() if here else "elsewhere", "", "/callers/bin")
    spawn = order(launcher(tmp_path, shared_paths=(Path("/"),)), origin=origin)
    assert (spawn.cwd, spawn.env["PATH"] == "/callers/bin") == (None, here)


def test_a_jobs_variables_may_refer_to_the_tasks_own(tmp_path):
    env = {"PATH": "/opt/x:${PATH}", "OUT": "${PWD}/${BIDWIRE_TASK_INDEX}"}
    spec = {"env": env, "env_templates": tuple(env), "origin": Origin(machine_id(), str(tmp_path), "/bin")}
    found = order(launcher(tmp_path), **spec).env
    assert (found["PATH"], found["OUT"]) == ("/opt/x:/bin", f"{tmp_path}/3")
    assert order(launcher(tmp_path), engine="wasm", **spec).env["OUT"] == "/3"


@pytest.mark.parametrize(("cpu_milli", "threads"), [(0, "1"), (500, "1"), (1000, "1"), (2001, "3")])
def test_threads_are_sized_to_the_tasks_cores(tmp_path, monkeypatch, cpu_milli, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    env = order(launcher(tmp_path), resources=Resources(cpu_milli)).env
    names = "BIDWIRE_CPUS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "GOMAXPROCS"
    assert {env[name] for name in names} == {threads}


def test_no_default_overrides_the_thread_count_that_a_job_sets(tmp_path):
    env = order(launcher(tmp_path), env={"OMP_NUM_THREADS": "8", "PYTHONUNBUFFERED": ""}).env
    assert (env["OMP_NUM_THREADS"], env["PYTHONUNBUFFERED"], env["RAYON_NUM_THREADS"]) == ("8", "", "1")
    assert not {"MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS"} & set(env)


def test_a_task_has_the_machines_settings_and_none_of_the_agents_secrets(tmp_path, monkeypatch):
    (tmp_path / "system").write_text('# A=1\nSITE="a b"\nexport TZ=UTC\nBIDWIRE_URL=nats://u:p@127.0.0.1\n')
    monkeypatch.setattr(login, "SYSTEM_FILES", [tmp_path / "system", tmp_path / "absent"])
    machine = {"TZ": "Asia/Tokyo", "LC_ALL": "C", "CUDA_HOME": "/c", "LD_LIBRARY_PATH": "/l", "no_proxy": "x"}
    personal = {"HF_HOME": "/h", "https_proxy": "http://me:word@127.0.0.1:1"}
    secrets = dict.fromkeys(["HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "SSH_AUTH_SOCK", "FI_AUTH_KEY"], "x")
    for name, value in (machine | personal | secrets).items():
        monkeypatch.setenv(name, value)
    own, other = order(launcher(tmp_path)).env, order(launcher(tmp_path, run_as="nobody")).env
    assert own == own | machine | personal | {"SITE": "a b"}
    assert other == other | machine | {"SITE": "a b", "USER": "nobody", "SHELL": "/bin/sh"}
    assert not {*secrets, "BIDWIRE_URL", "A"} & {*own, *other}
    assert not set(personal) & set(other)
