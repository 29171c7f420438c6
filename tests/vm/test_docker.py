"""The container tests and compose.yaml on a real Docker daemon, with images made in the machine."""

import json

import pytest

# Debian's Python stands in for the official image's, with the wheels that the Dockerfile would download.
MAKE_IMAGES = r"""
docker import --change 'ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels' \
    /opt/images/python.tar $(sed -n 's/^FROM //p' /src/Dockerfile)
cd $(mktemp -d)
mkdir bin
cp /usr/bin/busybox $(which nats-server) bin/
ln -s busybox bin/wget
ldd bin/nats-server | grep -o '/[^ ]*' | xargs cp --parents -t . || true
tar -c . | docker import --change 'ENV PATH=/bin' - $(sed -n 's/^ *image: //p' /src/compose.yaml)
"""
COMPOSE = "docker compose --project-directory /src --progress plain"
BIDWIRE = f"{COMPOSE} exec -T requester bidwire"


@pytest.fixture(scope="module")
def vm(vm):
    vm.run("systemctl start docker; docker info --format '{{.ServerVersion}} {{.Driver}} {{.CgroupDriver}}'")
    return vm


def test_the_container_tests_pass(vm):
    printed = vm.run("""
        cd /src
        export BIDWIRE_TEST_RUNTIME=docker
        /opt/bidwire/bin/pytest -v -rs --tb=short --timeout=800 tests/*/test_container*.py
    """)
    assert " passed" in printed.splitlines()[-1]


def test_compose_runs_a_job_and_its_nodes_keep_their_state_in_volumes(vm):
    vm.run(MAKE_IMAGES)
    vm.run(f"cd /src; deploy/make-passwords; {COMPOSE} up --build --wait")
    assert vm.run(f"{BIDWIRE} run --gpu 1 -- printenv BIDWIRE_NODE 2>/dev/null") == "gpu-node"

    # The task writes its output, and the node's container is removed before that can be published.
    script = "echo kept >out; touch /tmp/written; sleep 900"
    job = vm.run(f"{BIDWIRE} submit --select name=cpu-node --on-lost fail --output out -- sh -c '{script}'")
    vm.until(f"{COMPOSE} exec -T cpu-node test -e /tmp/written")
    vm.run(f"{COMPOSE} down; {COMPOSE} up --wait")
    vm.until(f"{BIDWIRE} get {job}")
    assert vm.run(f"{COMPOSE} exec -T requester cat results/0/out") == "kept"
    assert {node["name"] for node in json.loads(vm.run(f"{BIDWIRE} nodes --json"))} == {
        "cpu-node",
        "gpu-node",
    }
    vm.run(f"{COMPOSE} down")
