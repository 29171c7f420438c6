"""The tests of confinement on the machine's Linux 6.1, which stands for users' older kernels."""

import pytest


@pytest.mark.parametrize("tests", ["compute_node/keeper/test_sandbox.py", "e2e/test_confinement.py"])
def test_the_confinement_tests_pass(vm, tests):
    printed = vm.run(f"cd /src; /opt/bidwire/bin/pytest -m '' -v -rs --tb=short --timeout=800 tests/{tests}")
    assert " passed" in printed.splitlines()[-1] and "skipped" not in printed.splitlines()[-1]


def test_only_root_confines_where_user_namespaces_are_forbidden(vm):
    vm.run("sysctl user.max_user_namespaces=0")
    tests = "tests/e2e/test_confinement.py -k reaches_nothing"
    printed = vm.run(f"cd /src; /opt/bidwire/bin/pytest -m '' -rs --tb=short --timeout=800 {tests}")
    assert "2 passed, 1 skipped" in printed and "Run the node as root" in printed
