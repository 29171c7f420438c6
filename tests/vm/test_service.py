"""`install-service`, `restart`, `down` and `up` on a real systemd, for root and for an ordinary user.

The user's tests build on each other, since an emulated machine takes minutes to install a service.
"""

import json

import pytest

from tests.vm.units import AS_NODE, start_cluster

HOME = "/home/grace/100% $HOME of 'mine'"
SECRET = 'a "b" $c \\d'
USERS = "sudo -u grace XDG_RUNTIME_DIR=/run/user/2001 systemctl --user"
HOLD = "echo $BIDWIRE_ATTEMPT >>/tmp/$0.runs; echo $$ >/tmp/$0.pid; [ $BIDWIRE_ATTEMPT != 1 ] || sleep 9000"


@pytest.fixture(scope="module")
def vm(vm):
    """`grace` runs bidwire as that user does after `sudo`, with no login of her own."""
    vm.run(f"""
        # As on any real machine. It is what starts a lingering user's services, and the image leaves it out.
        systemctl add-wants multi-user.target systemd-logind.service
        useradd --create-home --uid 2001 grace
        install -d -o grace '/home/grace/my bin'
        ln -s /bin/echo '/home/grace/my bin/only-hers'
        cat >/usr/local/bin/grace <<'END'
#!/bin/bash
read -r home <<'TEXT'
{HOME}
TEXT
cd /home/grace
exec sudo -u grace env "BIDWIRE_HOME=$home" "PATH=/home/grace/my bin:/usr/local/bin:/usr/bin:/usr/sbin" \\
    AWS_SECRET_ACCESS_KEY='{SECRET}' bidwire "$@"
END
        chmod +x /usr/local/bin/grace
    """)
    return vm


def hold(vm, bidwire, name, node):
    """A job whose first attempt runs on, and one that waits for its room."""
    submit = f"{bidwire} submit --cpu 1 --select name={node}"
    held = vm.run(f"{submit} -- sh -c '{HOLD}' {name} 2>/dev/null")
    vm.until(f"test -s /tmp/{name}.pid")
    return held, vm.run(f"{submit} -- {'only-hers' if bidwire == 'grace' else 'echo'} queued 2>/dev/null")


def assert_runs_on(vm, name):
    assert vm.run(f"kill -0 $(cat /tmp/{name}.pid); cat /tmp/{name}.runs") == "1"


def states_at_end(vm, bidwire, jobs):
    vm.run(f"{bidwire} wait {' '.join(jobs)}")
    statuses = [json.loads(vm.run(f"{bidwire} status {job} --json")) for job in jobs]
    return [[attempt["state"] for attempt in status["tasks"][0]["attempts"]] for status in statuses]


def test_a_users_head_and_node_pass_to_services_and_come_back_after_a_reboot(vm):
    vm.run("""
        grace up --detach --no-node --port 4333
        grace node --name desk --cpu 1 --engine process </dev/null &>/root/desk.log &
    """)
    vm.until("ls /home/grace/*/node-flags/*.pid")
    jobs = hold(vm, "grace", "hers", "desk")
    vm.run("loginctl enable-linger grace; grace install-service")
    assert_runs_on(vm, "hers")
    vm.reboot()
    vm.until("ss -ltn | grep :4333")
    assert states_at_end(vm, "grace", jobs) == [["lost", "succeeded"], ["succeeded"]]


def test_a_users_service_obeys_down_and_up(vm):
    assert vm.run(f"grace down &>/dev/null; {USERS} is-active bidwire-up || true") == "inactive"
    assert vm.run(f"grace up --detach &>/dev/null; {USERS} is-active bidwire-up") == "active"


def test_a_users_services_keep_their_task_and_variables_through_a_repeat_and_a_restart(vm):
    hold(vm, "grace", "again", "desk")
    pids = f"{USERS} show --value -p MainPID bidwire-up bidwire-node"
    before = vm.run(pids)
    vm.run("grace install-service; grace restart; ! grep -q AWS_ /home/grace/.config/systemd/user/*.service")
    assert vm.run(pids) == before
    assert_runs_on(vm, "again")
    environment = vm.run(f"tr '\\0' '\\n' </proc/{before.split()[0]}/environ").splitlines()
    assert {f"BIDWIRE_HOME={HOME}", f"AWS_SECRET_ACCESS_KEY={SECRET}"} <= set(environment)


def test_a_user_can_remove_the_services_and_gets_none_without_lingering(vm):
    vm.run("grace install-service --remove; loginctl disable-linger grace")
    # This machine has no polkit, which is what lets users turn lingering on.
    assert "sudo loginctl enable-linger grace" in vm.run("! grace install-service up 2>&1")
    assert vm.run("find /home/grace/.config/systemd -name 'bidwire*'") == ""


def test_roots_head_and_node_restart_and_come_back_after_a_reboot(vm):
    start_cluster(vm)
    jobs = hold(vm, "bidwire", "roots", "gpu-1")
    vm.run(f"{AS_NODE} restart")
    assert_runs_on(vm, "roots")
    vm.reboot()
    vm.until("ss -ltn | grep :4222")
    assert states_at_end(vm, "bidwire", jobs) == [["lost", "succeeded"], ["succeeded"]]
