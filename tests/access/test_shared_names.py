"""A name that could mean two things never picks the wrong one."""

import json

import pytest

import bidwire
from tests.cluster import PATIENCE_S
from tests.e2e.scene import look, start

NEVER_PLACED = {"select": ["name=none"]}


@pytest.fixture(scope="module")
def head(module_cluster):
    return start(module_cluster, a="--cpu 1")


def client(head, name):
    return bidwire.Client(head.token("client", name).address(), patience_s=PATIENCE_S)


def roles(head, name):
    members = json.loads(head.cli("invite", "list", "--json").stdout)
    return [member["role"] for member in members if member["name"] == name]


def test_revoking_a_workstation_by_its_role_spares_the_person_that_it_is_named_after(head):
    head.token("node", "ada")
    with client(head, "ada") as ada:
        job = ada.submit(["true"], **NEVER_PLACED).id
    assert roles(head, "ada") == ["client", "node"]
    head.cli("revoke", "ada", "--role=node")
    assert roles(head, "ada") == ["client"]
    assert look(head, "status", job)["state"] == "queued"
    assert "no node is named 'ada'" in head.cli("revoke", "ada", "--role=node", code=2).stderr


def test_anothers_short_job_name_is_not_taken_for_the_start_of_an_id(head):
    with client(head, "bo") as bo:
        bystander = bo.submit(["true"], **NEVER_PLACED).id
        name = bystander[:5]
        meant = bo.submit(["true"], name=name, **NEVER_PLACED).id
    assert f"bo has: use its id, {meant}" in head.cli("cancel", name, code=2).stderr
    assert look(head, "status", bystander)["state"] == "queued"
    head.cli("cancel", meant)
    head.cli("rm", meant)
    assert look(head, "status", name)["id"] == bystander
