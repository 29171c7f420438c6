"""Our units on a real systemd, with cgroups v2."""

import pytest

from tests.vm.units import AS_HEAD, attempts_at_end, start_cluster, submit

LIMIT_BYTES = 64 * 2**20
OVERFLOW = "dd if=/dev/zero of=/dev/null bs=200M count=1"


@pytest.fixture(scope="module")
def vm(vm):
    start_cluster(vm)
    return vm


def start_task(vm, name, flags, then):
    """Its job and its pid. It runs `then` once /tmp/NAME.go exists."""
    script = f"echo $$ >/tmp/{name}.pid; until [ -e /tmp/{name}.go ]; do sleep 1; done; {then}"
    job = submit(vm, flags, script)
    vm.until(f"test -s /tmp/{name}.pid")
    return job, int(vm.run(f"cat /tmp/{name}.pid"))


def memory_limit(vm, pid):
    return vm.run(f"cat /sys/fs/cgroup$(cut -d: -f3 /proc/{pid}/cgroup)/memory.max")


def assert_the_limit_outlasts_restarts(vm, name, select, systemctl, unit):
    job, pid = start_task(vm, name, f"--memory 64MiB {select}", OVERFLOW)
    assert memory_limit(vm, pid) == str(LIMIT_BYTES)
    vm.run(f"{systemctl} daemon-reload; {systemctl} restart {unit}")
    vm.run(f"{systemctl} stop {unit}; {systemctl} start {unit}")
    # Only the new agent can run this, and it shows that new tasks get their limits too.
    shown = vm.run(
        f"bidwire run --cpu 0 --memory 32MiB {select} --"
        " sh -c 'cat /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/memory.max' 2>/dev/null"
    )
    assert (shown, memory_limit(vm, pid)) == (str(LIMIT_BYTES // 2), str(LIMIT_BYTES))

    vm.run(f"touch /tmp/{name}.go")
    (attempt,) = attempts_at_end(vm, job)
    assert attempt["exit_code"] == 137 and "the task's limit is 64MiB" in attempt["error"]
    assert vm.run(f"{systemctl} show --value -p NRestarts {unit}") == "0"


def test_a_memory_limit_outlasts_the_agents_restart(vm):
    assert_the_limit_outlasts_restarts(vm, "system", "", "systemctl", "bidwire-node")
    vm.until("! find /sys/fs/cgroup -type d -regex '.*/bidwire-[0-9a-f-]*' | grep .")


def test_a_memory_limit_outlasts_the_restart_of_a_users_own_unit(vm):
    as_ada = "sudo -u ada XDG_RUNTIME_DIR=/run/user/2000"
    vm.run(f"""
        useradd --create-home --uid 2000 ada
        loginctl enable-linger ada
        {AS_HEAD} invite node desk | install -o ada -m 600 /dev/stdin ~ada/token
        cat >/etc/systemd/user/node.service <<END
[Service]
ExecStart=/opt/bidwire/bin/bidwire node --join %h/token --trust ada
Delegate=yes
END
        systemctl restart user@2000
        {as_ada} systemctl --user start node
    """)
    vm.until("bidwire nodes | grep desk")
    try:
        assert_the_limit_outlasts_restarts(
            vm, "user", "--select name=desk", f"{as_ada} systemctl --user", "node"
        )
    finally:
        vm.run(f"{as_ada} systemctl --user stop node")


def test_a_node_that_may_make_no_scope_restarts_and_watches_memory(vm):
    """With the subgroup that our earlier units had, which newer systemd cannot restart once it has limits."""
    vm.run(f"""
        useradd --create-home bob
        {AS_HEAD} invite node plain | install -o bob -m 600 /dev/stdin ~bob/token
        systemd-run --unit plain --uid bob -p KillMode=process -p Delegate=yes \\
            -p DelegateSubgroup=bidwire-daemons bidwire node --join ~bob/token --trust ada
    """)
    vm.until("bidwire nodes | grep plain")
    try:
        hold = "python3 -c 'import time; held = b\"x\" * 200_000_000; time.sleep(600)'"
        job, _ = start_task(vm, "plain", "--memory 64MiB --select name=plain", hold)
        vm.run("systemctl restart plain; touch /tmp/plain.go")
        (attempt,) = attempts_at_end(vm, job)
        assert attempt["exit_code"] == 137 and "the task's limit is 64MiB" in attempt["error"]
    finally:
        vm.run("systemctl stop plain")


def test_a_task_runs_on_while_the_head_restarts(vm):
    job, _ = start_task(vm, "head", "", "echo done")
    vm.run("systemctl restart bidwire-up; touch /tmp/head.go")
    vm.until("bidwire nodes")
    assert [attempt["exit_code"] for attempt in attempts_at_end(vm, job)] == [0]
    assert vm.run(f"bidwire logs {job}") == "done"


def test_a_disk_limit_stops_a_task(vm):
    job = submit(vm, "--disk 10MiB", "head -c 30M /dev/zero >$TMPDIR/big; sleep 600")
    (attempt,) = attempts_at_end(vm, job)
    assert attempt["exit_code"] == 137 and "its limit is 10MiB" in attempt["error"]


def test_a_task_that_takes_all_memory_dies_and_no_daemon_does(vm):
    daemons = (
        "systemctl show --value -p MainPID bidwire-up bidwire-node; pgrep -f 'bidwire_node[.]keeper /var'"
    )
    before = vm.run(daemons)
    job = submit(vm, "", "cat /proc/self/oom_score_adj; exec tail /dev/zero")
    (attempt,) = attempts_at_end(vm, job)
    assert "the node ran out of memory" in attempt["error"]
    assert (vm.run(f"bidwire logs {job}"), vm.run(daemons)) == ("1000", before)


def test_tasks_that_a_reboot_ends_run_again_at_no_cost_in_retries(vm):
    """One of them answers the shutdown's SIGTERM with exit code 0, which must not pass for its success."""
    wait = "[ $BIDWIRE_ATTEMPT != 1 ] || { touch /tmp/reboot-$BIDWIRE_JOB_ID; sleep 900 & wait; }"
    jobs = [submit(vm, "--cpu 0 --memory 64MiB", trap + wait) for trap in ("", "trap 'exit 0' TERM; ")]
    for job in jobs:
        vm.until(f"test -e /tmp/reboot-{job}")
    vm.reboot()
    vm.until("bidwire nodes")
    for job in jobs:
        assert [attempt["state"] for attempt in attempts_at_end(vm, job)] == ["lost", "succeeded"]
