"""The secrets that a job carries, as a Slurm script's does its environment, in the simulated cluster."""

import pytest

from bidwire_requester.config.secrets_key import SecretsKey
from bidwire_shared.protocol import api
from tests.faults.driving import call, cluster, finish, restart_requester, submit
from tests.faults.scenario import job, node


def carrying(world):
    owner = submit(world, job(1)).owner
    encrypted = world.leader.machine.cluster.config.secrets_key.encrypt(owner, "CARRIED", "hunter2")
    return submit(world, job(1, secrets=("CARRIED",), encrypted_secrets={"CARRIED": encrypted}))


def stored(world, its):
    return world.leader.machine.cluster.state.jobs[its.id]


@pytest.mark.parametrize("keep_jobs", [False, True])
def test_they_go_with_a_revoked_client_unless_its_jobs_are_kept(keep_jobs):
    world = cluster(node("a"))
    finish(world, old := carrying(world))
    call(world, api.SetSecret("STORED", "value"))
    call(
        world, api.AccessChanged("list", 1, 0.0, "owner", "revoke", "client", old.owner, keep_jobs=keep_jobs)
    )
    restart_requester(world)
    state, spec = world.leader.machine.cluster, stored(world, old).spec
    values = state.secret_values(old.owner, ["CARRIED", "STORED"], spec.encrypted_secrets)
    assert values == ({"CARRIED": "hunter2", "STORED": "value"} if keep_jobs else {})
    again = call(world, api.Submit([api.NewJob("again", spec)]))
    assert ("submit its script again" in str(again)) != keep_jobs


def test_a_job_whose_key_is_lost_fails_and_says_to_submit_it_again(monkeypatch):
    world = cluster(node("a", 1))
    submit(world, job(5))
    waiting = carrying(world)
    monkeypatch.setattr(world.leader.machine.cluster.config.secrets_key, "_key", SecretsKey()._key)
    # The simulation checks each result against this, and the task never runs.
    world.runs[waiting.id, 0, 1, "a"] = 125
    finish(world, waiting)
    assert waiting.state == "failed"
    assert waiting.tasks[0].attempts[-1].error.endswith("submit its script again")
