"""What one client can see and change of another's, on a cluster with a real node."""

import asyncio
import json
import subprocess

import pytest

import bidwire
from bidwire.client.channel import Channel
from bidwire_shared.protocol import api
from bidwire_shared.protocol.views import Receipt
from tests.cluster import PATIENCE_S, find, until
from tests.e2e.scene import Held, start

TOKEN = "hf_4f9c2e7a1b8d"


class Team:
    def __init__(self, cluster):
        self.cluster = start(cluster, "max_queued_jobs = 20", one="--cpu 8 --trust ada --trust bob")
        self.tokens = {name: cluster.token("client", name) for name in ("ada", "bob", "eve")}
        self.tokens["ops"] = cluster.token("client", "ops", admin=True)
        self.clients = {name: bidwire.Client(t.address(), patience_s=30) for name, t in self.tokens.items()}

    def __getattr__(self, name):
        return self.clients[name]

    def cli(self, name, *args, **options):
        return self.cluster.cli(*args, env={"BIDWIRE_TOKEN": self.tokens[name].encode()}, **options)

    def type_in(self, name, text, *args):
        env = {"BIDWIRE_TOKEN": self.tokens[name].encode()}
        process = self.cluster.popen(*args, env=env, stdin=subprocess.PIPE)
        return "".join(process.communicate(text, PATIENCE_S)), process.returncode

    def ask(self, name, request, view):
        async def ask():
            channel = Channel(self.tokens[name].address(), 30, print)
            try:
                return await channel.ask(request, view)
            finally:
                await channel.close()

        return asyncio.run(ask())


@pytest.fixture(scope="module")
def team(module_cluster):
    made = Team(module_cluster)
    yield made
    for client in made.clients.values():
        client.close()


def refusal(call, *args, **fields):
    with pytest.raises(bidwire.BidwireError) as caught:
        call(*args, **fields)
    return caught.value


def test_others_see_a_jobs_name_owner_state_and_resources_until_it_is_shared(team):
    job = team.ada.submit(
        ["no-such-plum", "{{lr}}"],
        name="mine",
        matrix={"lr": ["plum2"]},
        env={"K": "pear"},
        resources={"cpu": 2},
    )
    assert "plum" in job.wait(PATIENCE_S).reason
    seen = team.cli("bob", "status", job.id, "--json").stdout
    assert "plum" not in seen and "pear" not in seen
    status = json.loads(seen)
    assert (status["name"], status["owner"], status["state"]) == ("mine", "ada", "failed")
    assert status["spec"]["resources"] == {"cpu_milli": 2000}
    assert "bidwire share" in team.cli("bob", "status", job.id).stderr
    for call in team.bob.why, team.bob.stdout, lambda job: list(team.bob.logs(job)):
        assert f"bidwire share {job.id}" in refusal(call, job.id).message
    assert refusal(team.bob.share, job.id).code == "forbidden"
    assert team.ops.status(job.id).spec.env == {"K": "pear"}

    team.cli("ada", "share", "mine")
    shared = team.bob.status(job.id)
    assert (shared.tasks[0].parameters, shared.spec.env) == ({"lr": "plum2"}, {"K": ""})
    assert refusal(team.bob.retry, job.id).code == "forbidden"
    job.share(undo=True)
    assert not team.bob.status(job.id).readable


def test_a_decline_that_quotes_a_job_is_for_its_readers(team):
    job = team.ada.submit(["true"], workdir="/no/such/plum")
    until(lambda: any("plum" in (event.reason or "") for event in team.ada.bids(job=job)), "a decline")
    seen = [event for event in team.bob.bids() if event.job == job.id]
    assert any(event.event == "declined" for event in seen)
    assert "plum" not in repr(seen) + repr(team.bob.status(job.id))
    job.cancel()


def test_an_id_has_one_form_and_own_names_come_first(team):
    def submit(job_id):
        return team.ask("eve", api.Submit([api.NewJob(job_id, bidwire.JobSpec(("true",)))]), list[Receipt])

    assert "cannot read this request" in refusal(submit, "train").message
    name = "0123456789abcdef"
    own = team.ada.submit(["true"], name=name)
    submit(name)
    assert (team.ada.job(name).id, team.bob.job(name).id) == (own.id, name)
    team.eve.wait(name, PATIENCE_S)
    team.eve.rm(name)
    assert refusal(submit, name).code == "conflict"


def test_a_job_named_after_an_earlier_one_does_not_take_its_id(team):
    first = team.ada.submit(["true"])
    team.ada.submit(["true"], name=first.id)
    assert team.ada.job(first.id).id == first.id


def test_a_client_who_fills_the_queue_shuts_out_nobody_else(team):
    waiting = {"command": ["true"], "select": "zone=nowhere"}
    team.eve.submit_many([waiting] * 20)
    assert refusal(team.eve.submit, waiting).code == "queue_full"
    assert team.ada.submit(["true"]).wait(PATIENCE_S).state == "succeeded"
    assert refusal(team.ada.cancel_all, owner="eve").code == "forbidden"
    assert team.ada.cancel_all() == []
    assert len(team.cli("ops", "cancel", "--owner", "eve").stdout.splitlines()) == 20
    assert team.eve.status(team.eve.jobs(owner="eve")[0]).reason == "cancelled by ops"
    team.eve.submit(waiting)
    assert len(json.loads(team.cli("eve", "cancel", "--all", "--json").stdout)) == 1


def test_force_stops_a_task_whatever_its_grace(team):
    job = team.ada.submit("trap '' TERM; echo up; while :; do sleep 1; done", kill_grace="365d")
    until(job.stdout, "its start")
    assert job.cancel().changed == 1
    assert "--force" in team.cli("ada", "cancel", job.id).stdout
    team.cli("ops", "cancel", job.id, "--force")
    assert job.wait(PATIENCE_S).state == "cancelled"


def test_force_also_ends_what_a_task_left_behind(team):
    job = team.ada.submit("trap '' TERM; (while :; do sleep 1; done) & echo up", kill_grace="365d")
    until(job.stdout, "its start")
    job.cancel(force=True)
    assert job.wait(PATIENCE_S).ended_at


def test_a_secret_reaches_its_task_and_nothing_else(team):
    said, code = team.type_in("ada", f"{TOKEN}\n", "secret", "set", "HF_TOKEN")
    assert code == 0 and TOKEN not in said
    script = 'echo "$HF_TOKEN" | rev; echo "token $HF_TOKEN."; echo $HF_TOKEN >&2'
    ran = team.cli("ada", "run", "--name", "secretive", "--secret", "HF_TOKEN", "--shell", script)
    assert ran.stdout == f"{TOKEN[::-1]}\ntoken ***.\n" and "***" in ran.stderr
    shown = [
        team.cli("ada", "status", "secretive", "--json").stdout,
        team.cli("ada", "submit", "--dry-run", "--secret", "HF_TOKEN", "--", "true").stdout,
        team.cli("ada", "secret", "list", "--json").stdout,
        team.cli("ops", "audit").stdout,
    ]
    assert all("HF_TOKEN" in text and TOKEN not in text for text in shown)
    files = [path for path in find(team.cluster.folder) if path.is_file()]
    assert any(b"secretive" in path.read_bytes() for path in files)
    assert [path for path in files if TOKEN.encode() in path.read_bytes()] == []
    assert team.bob.secret_list() == []
    assert "secret set HF_TOKEN" in refusal(team.bob.submit, ["true"], secrets=["HF_TOKEN"]).message


def test_a_value_typed_as_an_argument_is_refused_unseen(team):
    for args in (["HF_TOKEN", TOKEN], [f"HF_TOKEN={TOKEN}"]):
        assert TOKEN not in team.cli("ada", "secret", "set", *args, code=2).stderr
    for name, value in [("A", ""), ("A", "a\0b"), ("A", "x" * 70_000), ("1A", "value"), ("PWD", "value")]:
        assert isinstance(refusal(team.ada.secret_set, name, value), bidwire.InputError)


def test_a_task_whose_secret_was_removed_fails_with_the_cure(team):
    team.bob.secret_set("KEY", "first value")
    gate = Held(team.cluster)
    job = team.bob.submit('test "$KEY" = "second value"', secrets="KEY", after=[gate.id])
    team.cli("bob", "secret", "rm", "KEY")
    gate.release()
    assert "secret set KEY" in job.wait(PATIENCE_S).reason
    team.bob.secret_set("KEY", "second value")
    job.retry()
    assert job.wait(PATIENCE_S).state == "succeeded"


def test_jobs_filters(team):
    jobs = [team.bob.submit(["true"], name=name).id for name in ("fit[1]", "fit-2")]

    def listed(*flags):
        return [job["id"] for job in json.loads(team.cli("ada", "jobs", "--json", *flags).stdout)][::-1]

    assert listed("--owner", "bob", "--name", "fit*", "--since", "1h") == jobs
    assert [job.id for job in team.ada.jobs(name="fit[1]")] == jobs[:1]
    assert listed("--since", "2200-01-01") == team.ada.jobs(name="fit*", owner="ada") == []


def test_a_label_places_waiting_work_and_outlasts_restarts_until_the_agent_says_otherwise(team):
    cluster, job = team.cluster, team.ada.submit(["true"], select="disk=fast")
    assert refusal(team.ada.label, "one", {"disk": "fast"}).code == "forbidden"
    assert "pool" in team.cli("ops", "label", "one", "pool=x", code=2).stderr
    team.cli("ops", "label", "one", "disk=fast")
    assert job.wait(PATIENCE_S).state == "succeeded"

    cluster.add_node("two", "--label", "zone=eu,rack=1")
    team.ops.label("two", {"zone": "us", "disk": "slow"}, remove=["rack"])
    cluster.nodes["two"].stop()
    cluster.add_node("two", "--label", "zone=asia,rack=1")
    labels = next(node.labels for node in team.ops.nodes() if node.name == "two")
    assert (labels["zone"], labels["disk"], labels.get("rack")) == ("asia", "slow", None)


def test_forget_refuses_a_live_node_and_frees_the_tasks_of_a_dead_one(team):
    cluster = team.cluster
    agent = cluster.add_node("three", "--label", "favourite=yes")
    held = Held(cluster, "--select", "favourite=yes").started()
    assert "is running" in team.cli("ops", "forget", "three", code=2).stderr
    agent.kill()
    assert refusal(team.ada.forget, "three").code == "forbidden"
    assert "1 task counted as lost" in team.cli("ops", "forget", "three").stdout
    assert "three" not in [node.name for node in team.ops.nodes()]
    assert team.ops.status(held.id).state == "queued"
    team.ops.cancel(held.id)
    held.run_out()


def test_the_audit_log_secrets_and_shares_outlast_the_requester(team):
    team.ada.secret_set("KEPT", "kept value")
    job = team.ada.submit('test "$KEPT" = "kept value"', secrets=["KEPT"], select="late=yes")
    job.share()
    other = team.bob.submit(["true"], select="zone=nowhere")
    team.ops.cancel(other.id)
    team.ops.drain("one")
    team.cluster.requester.restart()
    team.ops.resume("one")
    team.ops.label("one", {"late": "yes"})
    assert team.bob.wait(job.id, PATIENCE_S).state == "succeeded" and team.bob.status(job.id).readable

    def last(client, limit):
        return [(entry.by, entry.action, entry.target) for entry in client.audit(limit=limit)]

    cancel = ("ops", "cancel", other.id)
    by_ops = [("ops", action, "one") for action in ("drain", "resume", "label")]
    assert last(team.ops, 6) == [("ada", "secret set", "KEPT"), ("ada", "share", job.id), cancel, *by_ops]
    assert last(team.bob, 1) == [cancel]
