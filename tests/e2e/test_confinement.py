"""What a colleague's task cannot do on the quick start's cluster, where the owner's can."""

import contextlib
import json
import os
import pwd
import shlex
import sys
import zipfile

import pytest

import bidwire_node
from tests.cluster import until
from tests.e2e.lab import DECOY, IS_ROOT, ORDINARY_UID, Lab, one_in_ci

OWNERS = {"user": ("user",), "root": ("root",), "run-as": ("root", "--run-as", "daemon")}
CONNECT = """perl -MIO::Socket::UNIX -e 'IO::Socket::UNIX->new(Peer => shift) or exit 1'"""
WORKERS = """#!/usr/bin/env python
import multiprocessing, os, pty, socket
from multiprocessing import shared_memory

def fill(name):
    block = shared_memory.SharedMemory(name)
    block.buf[0] = 7

if __name__ == "__main__":
    block = shared_memory.SharedMemory(create=True, size=1)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.map(fill, [block.name])
    pty.openpty()
    open("answer", "w").write(f"{block.buf[0]} {socket.gethostbyname('localhost')}")
    block.unlink()
"""


@pytest.fixture(scope="module", params=one_in_ci(OWNERS))
def lab(request):
    with contextlib.closing(Lab(*OWNERS[request.param])) as made:
        made.kind = request.param
        made.start()
        if trouble := [line for line in (made.home / "up/up.log").open() if "cannot confine" in line]:
            assert "cannot make namespaces" in trouble[0]
            pytest.skip(trouble[0])
        yield made


only_once = pytest.mark.parametrize("lab", ["user"], indirect=True)
with_each_mechanism = pytest.mark.parametrize("lab", ["user", "root"], indirect=True)


def succeeding(lab, who, tries, *flags):
    """The names of those shell commands that succeed in a task of this client's."""
    script = "\n".join(f"({command}) >/dev/null 2>&1 && echo {name}" for name, command in tries.items())
    return set(lab.as_client(who, "run", *flags, "--shell", f"{script}\ntrue").stdout.split())


def facts(lab, who, script, *flags, **options):
    return lab.as_client(who, "run", *flags, "--shell", script, **options).stdout.splitlines()


def test_a_colleague_reaches_nothing_of_the_owners_or_of_bidwires(lab):
    [state] = (lab.home / "nodes").glob("head-*/keeper")
    keeper, state = int((state / "lock").read_text()), state.parent
    tries = {
        "read_key": f"cat {lab.user_home}/.ssh/id_decoy",
        "plant_key": f"touch {lab.user_home}/.ssh/authorized_keys",
        "write_home": f"touch {lab.user_home}/.profile",
        "read_unopened": f"cat {lab.outside}/file",
        "see_credentials": f"test -e {lab.home}/cluster.json",
        "see_state": f"test -e {state}/node",
        "read_installation": f"cat {bidwire_node.__file__}",
        "see_keeper": f"test -e /proc/{keeper}/cmdline && grep -q keeper /proc/{keeper}/cmdline",
        **{name: f"{CONNECT} {path}" for name, path in lab.sockets.items()},
    }
    # An ordinary user's rights stop a task under --run-as, too.
    beyond_run_as = {
        "read_credentials": f"cat {lab.home}/cluster.json",
        "change_state": f"touch {state}/planted",
        "signal_keeper": f"kill -0 {keeper}",
        "keepers_variables": f"grep -q {DECOY} /proc/[0-9]*/environ",
        "keepers_socket": f"cd {state}/keeper && {CONNECT} socket",
        "invite": f"BIDWIRE_HOME={lab.home} {sys.executable} -m bidwire invite client x --admin",
    }
    assert succeeding(lab, "ada", tries | beyond_run_as) == set()
    control = tries if lab.kind == "run-as" else tries | beyond_run_as
    assert succeeding(lab, "owner", control) == set(control)


def test_a_colleague_has_the_system_and_the_opened_paths_but_no_secret_and_no_root(lab):
    tries = {
        "shared": f"touch {lab.shared}/from-ada",
        "opened_in_home": f"touch {lab.project}/from-ada",
        "python": "python -c 'import msgspec, ssl'",
        "change_python": f"test -w {sys.prefix}",
        "change_system": "test -w /etc/passwd || test -w /usr/bin || test -w /sys/kernel",
        "secret": f"env | grep -E '{DECOY}|SSH_AUTH_SOCK|DOCKER_HOST|DBUS|BIDWIRE_(HOME|TOKEN)'",
    }
    assert succeeding(lab, "ada", tries) == {"shared", "opened_in_home", "python"}
    ordinary = ORDINARY_UID if IS_ROOT else os.geteuid()
    user = {"root": "nobody", "run-as": "daemon"}.get(lab.kind)
    assert (lab.project / "from-ada").stat().st_uid == (pwd.getpwnam(user).pw_uid if user else ordinary)


@with_each_mechanism
def test_two_colleagues_tasks_are_kept_apart(lab):
    mark, told = f"mark-{os.urandom(4).hex()}", lab.shared / "told"
    places = '"$PWD" "$HOME" /tmp /var/tmp /dev/shm'
    holding = f"for f in {places}; do touch $f/{mark}; echo $f; done >{told}.new; mv {told}.new {told}"
    job = lab.as_client("ada", "submit", "--shell", f"{holding}; exec sleep 86399").stdout.strip()
    until(told.exists)
    tries = {f"file{n}": f"test -e {folder}/{mark}" for n, folder in enumerate(told.read_text().split())}
    process = "grep -lx -z '8639[9]' /proc/[0-9]*/cmdline | cut -d/ -f3"
    tries |= {"see": f'test -n "$({process})"', "signal": f"kill -0 $({process})"}
    assert succeeding(lab, "bo", tries) == set()
    assert succeeding(lab, "ada", tries) == set(tries)
    assert {"see", "signal"} <= succeeding(lab, "owner", tries)
    lab.as_client("ada", "cancel", job)


@pytest.mark.skipif(not IS_ROOT, reason="needs root, for the stand-in devices")
@with_each_mechanism
def test_a_colleague_can_open_only_the_gpus_awarded(lab):
    script = (
        'for f in /dev/nvidia*; do cat $f 2>/dev/null && echo ${f#/dev/}; done; echo "=$CUDA_VISIBLE_DEVICES"'
    )
    card = "--gpu", 1, "--gpu-model", "C"
    assert sorted(facts(lab, "ada", script, *card)) == ["=0", "nvidia-uvm", "nvidia1", "nvidiactl"]
    assert facts(lab, "ada", script) == ["="]
    assert {"=2", "nvidia0", "nvidia1", "nvidia2"} <= set(facts(lab, "owner", script, *card))


@only_once
def test_a_colleague_starts_in_the_callers_folder_only_if_that_is_open(lab):
    assert facts(lab, "ada", "pwd", cwd=lab.project) == [str(lab.project)]
    [fresh, variable] = facts(lab, "ada", "pwd -P; printenv PWD", cwd=lab.user_home)
    assert fresh == variable and fresh.startswith(str(lab.home))


@with_each_mechanism
def test_a_staged_script_with_workers_and_shared_memory_delivers_its_output(lab):
    job = {"command": WORKERS, "outputs": ["answer"], "env": {"PATH": lab.env["PATH"]}}
    (lab.work / "job.json").write_text(json.dumps(job))
    job = lab.as_client("ada", "submit", "-f", "job.json").stdout.strip()
    lab.as_client("ada", "wait", job)
    lab.as_client("ada", "get", job)
    assert [file.read_text() for file in lab.work.rglob("answer")] == ["7 127.0.0.1"]


@only_once
def test_a_colleague_installs_packages_in_a_home_that_lasts(lab):
    wheel = lab.project / "tiny-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as files:
        files.writestr("tiny.py", "print('tiny')")
        files.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        files.writestr(
            "tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        files.writestr("tiny-1.dist-info/RECORD", "")
    install = f"python -m pip --python ~/env/bin/python install -q --no-index {shlex.quote(str(wheel))}"
    facts(lab, "ada", f"python -m venv --without-pip ~/env && {install}")
    assert facts(lab, "ada", "~/env/bin/python -m tiny") == ["tiny"]


def test_a_command_in_a_colleagues_task_has_a_terminal_its_gpu_and_no_more(lab):
    job = lab.as_client("ada", "submit", "--gpu", 1, "--", "sleep", 600).stdout.strip()
    until(lambda: lab.json("status", job)["tasks"][0]["attempts"], "an award")
    script = f"tty; ls /dev/nvidia[0-9] | wc -l; test -e {lab.user_home}/.ssh/id_decoy || echo hidden"
    for who in "ada", "owner":
        printed = lab.as_client(who, "exec", job, "-t", "--", "sh", "-c", script).stdout.split()
        assert (printed[0].startswith("/dev/pts/"), printed[1:]) == (True, ["1", "hidden"])
    lab.cli("cancel", job)
    lab.cli("wait", job, code=1)


@pytest.mark.slow
@pytest.mark.parametrize("who", ["ada", "owner"])
def test_a_task_is_measured_and_writes_metrics_that_no_colleague_reaches(lab, who):
    # The loop is an orphan, whose time a sandbox's init does not keep.
    script = """echo '{"loss": 0.5}' >> $BIDWIRE_METRICS; echo $BIDWIRE_METRICS
    (sh -c 'while :; do :; done' &); until [ -e "$0" ]; do sleep 0.05; done"""
    gate = lab.shared / f"measured-{who}"
    job = lab.as_client(who, "submit", "--", "sh", "-c", script, gate).stdout.strip()

    def task():
        return json.loads(lab.as_client(who, "status", job, "--json").stdout)["tasks"][0]

    def cpu_s():
        return sum((attempt["usage"] or {}).get("cpu_s") or 0 for attempt in task()["attempts"])

    seen_s = lab.until(lambda: (spent := cpu_s()) > 0.15 and spent)
    assert not succeeding(lab, "bo", {"read": f"cat {lab.as_client(who, 'logs', job).stdout.strip()}"})
    gate.touch()
    lab.as_client(who, "wait", job)
    assert (task()["metrics"], cpu_s() >= seen_s) == ({"loss": 0.5}, True)
