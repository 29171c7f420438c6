"""Which cgroups the keeper leaves for a scope. tests/vm moves one on a real systemd."""

import pytest

from bidwire_node.keeper.processes.scope import Service, find_service

USER = "/user.slice/user-7.slice"


@pytest.mark.parametrize(
    ("cgroup", "service"),
    [
        ("/system.slice/node.service", Service("node.service", "system.slice", "--system")),
        ("/a.slice/a-b.slice/n@1.service/bidwire-daemons", Service("n@1.service", "a-b.slice", "--system")),
        (f"{USER}/user@7.service/app.slice/node.service", Service("node.service", "app.slice", "--user")),
        (f"{USER}/session-2.scope", None),
        (f"{USER}/user@7.service/app.slice/terminal.scope", None),
        ("/system.slice/bidwire-keeper-1.scope/bidwire-daemons", None),
        ("/system.slice/slurmd.service/job_1", None),
        ("/", None),
    ],
)
def test_only_a_services_own_processes_leave_it(cgroup, service):
    assert find_service(f"4:memory:/system.slice/other.service\n0::{cgroup}\n") == service
