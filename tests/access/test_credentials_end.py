"""Revoking, renewing and expiry, and a node's token that is bound to its first machine."""

import json
import signal

import anyio
import msgspec
import pytest

import bidwire
from bidwire.home.tokens import parse_token
from bidwire.local.access import refused_node
from bidwire_shared.errors import ClusterError
from tests.cluster import PATIENCE_S, until
from tests.e2e.scene import Held, attempts, finish, is_gone, look, node, start

NEVER_PLACED = {"select": ["name=none"]}


@pytest.fixture(scope="module")
def head(module_cluster):
    return start(module_cluster, a="--cpu 4")


def client(token):
    return bidwire.Client(token.address(), patience_s=PATIENCE_S)


def is_refused(token, said):
    with client(token) as refused, pytest.raises(ClusterError, match=said) as error:
        refused.jobs()
    return error.value.code == "refused"


def printed_token(head, *args):
    return parse_token(head.cli(*args).stdout, "what it printed")


def audited(head, name):
    entries = json.loads(head.cli("audit", "--json").stdout)
    return sorted(entry["action"] for entry in entries if entry["target"] == name)


class Far:
    """A machine with a home of its own."""

    def __init__(self, head, name):
        self._head, self.log = head, head.folder / f"{name}.log"
        self.env = {"BIDWIRE_HOME": str(head.folder / name), "BIDWIRE_URL": ""}

    def start(self, *flags):
        with self.log.open("w") as log:
            self.agent = self._head.popen("node", "--cpu=1", *flags, env=self.env, stderr=log)
        until(lambda: "joined the cluster" in self.log.read_text() or self.agent.poll(), "it to join")
        assert self.agent.poll() is None, self.log.read_text()
        return self

    def refusal(self, *flags):
        return self._head.cli("node", *flags, env=self.env, code=125).stderr


def test_a_revoked_clients_jobs_are_cancelled_unless_they_are_kept(head):
    with client(head.token("client", "ada")) as ada, client(head.token("client", "bob")) as bob:
        gone, kept = (one.submit(["true"], **NEVER_PLACED).id for one in (ada, bob))
    assert "its jobs are cancelled" in head.cli("revoke", "ada").stderr
    assert "its jobs go on" in head.cli("revoke", "bob", "--keep-jobs").stderr
    assert [look(head, "status", job)["state"] for job in (gone, kept)] == ["cancelled", "queued"]
    assert "a client named 'bob' was revoked" in head.cli("invite", "client", "bob").stderr
    assert audited(head, "bob") == ["invite", "revoke"]


def test_what_was_revoked_while_no_requester_ran_never_starts(head):
    blocker, ran = Held(head, "--cpu=4").started(), head.work / "ran"
    with client(head.token("client", "eve")) as eve:
        job = eve.submit(["touch", str(ran)]).id
    head.requester.stop()
    head.issuer.remove_member("eve")
    blocker.run_out()
    head.requester.start()
    assert finish(head, blocker.id) == [("a", "succeeded")]
    assert finish(head, job) == [] and not ran.exists()
    until(lambda: not head.issuer.access_list().pending, "the list to drop what the journal has")
    assert audited(head, "eve") == ["revoke"]


def test_a_revoked_nodes_task_is_stopped_first_and_runs_again_at_no_cost(head):
    far = Far(head, "b").start("--join", head.cli("invite", "node", "b").stdout.strip())
    script = f"trap '' TERM; echo $$ >> {head.work}/b.pids; [ $BIDWIRE_NODE = a ] || exec sleep 600"
    job = head.submit("--select=favour_name=b", "--kill-grace=365d", "--on-lost=fail", "--shell", script)
    pid = int(until(lambda: (head.work / "b.pids").exists() and (head.work / "b.pids").read_text()))
    said = head.cli("revoke", "b", "--grace=0").stderr
    assert is_gone(pid) and "may still run" not in said
    assert finish(head, job)[-1] == ("a", "succeeded")
    assert far.agent.wait(PATIENCE_S) == 125
    assert "b" not in [one["name"] for one in look(head, "nodes")]


def test_a_node_that_was_away_when_it_was_revoked_kills_its_tasks_when_it_returns(head):
    far = Far(head, "c").start("--join", head.cli("invite", "node", "c").stdout.strip())
    job = Held(head, "--select=name=c").started()
    far.agent.terminate()
    until(lambda: not node(head, "c")["connected"], "its goodbye")
    assert "may still run there" in head.cli("revoke", "c").stderr
    assert not is_gone(job.pids[0])
    assert "revoked" in far.refusal()
    assert is_gone(job.pids[0])


def test_a_token_stays_with_its_first_machine_until_it_is_renewed_or_the_node_forgotten(head):
    token = head.cli("invite", "node", "d").stdout.strip()
    first, second = Far(head, "first").start("--join", token), Far(head, "second")
    job = Held(head, "--select=name=d").started()
    first.agent.terminate()
    first.agent.wait(PATIENCE_S)
    head.requester.restart()
    said = second.refusal("--join", token)
    assert "its token is bound to that one" in said and "`bidwire forget d`" in said

    # A renewal that reaches the running agent keeps its task, and binds the name again.
    first.start()
    renewed = head.cli("renew", "d").stdout.strip()
    head.cli("join", renewed, env=first.env)
    until(lambda: first.log.read_text().count("joined the cluster") == 2, "it to take the token up")
    assert "its token is bound to that one" in second.refusal("--join", renewed)
    job.release()
    assert finish(head, job.id) == [("d", "succeeded")] and len(job.pids) == 1

    first.agent.terminate()
    until(lambda: not node(head, "d")["connected"], "its goodbye")
    third = head.cli("renew", "d").stdout.strip()
    second.start("--join", third).agent.send_signal(signal.SIGTERM)
    until(lambda: not node(head, "d")["connected"], "its goodbye")
    head.cli("forget", "d")
    first.start("--join", third).agent.terminate()


def test_a_token_expires_under_a_live_connection_and_cancels_nothing(head):
    # Its time is cut short in the list, so that a slow machine cannot miss it.
    token = printed_token(head, "invite", "client", "tom", "--expires=30d")
    with client(token) as tom:
        job = tom.submit(["true"], **NEVER_PLACED)
        until(lambda: not head.issuer.access_list().pending)
        path = head.home / "up" / "access" / "roster.json"
        path.with_name("draft").write_text(path.read_text().replace(repr(token.expires_at), "1.0"))
        path.with_name("draft").replace(path)
        with pytest.raises(ClusterError, match="refuses"):
            job.wait(PATIENCE_S)
    assert is_refused(msgspec.structs.replace(token, expires_at=1.0), "they expired at")
    assert "expired 19" in next(row for row in head.cli("invite", "list").stdout.splitlines() if "tom" in row)
    assert "`bidwire renew tom`" in head.cli("invite", "client", "tom", code=2).stderr

    renewed = printed_token(head, "renew", "tom")
    assert renewed.expires_at == pytest.approx(token.expires_at, abs=3600)
    with client(renewed) as tom:
        assert tom.status(job.id).state == "queued"
    assert audited(head, "tom") == ["expire", "invite", "renew"]
    assert printed_token(head, "renew", "tom", "--expires=never").expires_at is None
    assert is_refused(renewed, "revoked or renewed")


def test_the_owner_and_a_node_on_the_head_renew_their_credentials_under_a_running_task(head):
    job, before = Held(head, "--select=name=a").started(), head.issuer.access_list()
    head.cli("renew")
    head.cli("renew", "a")
    with (
        bidwire.Client(before.address(before.builtin.owner)) as old,
        pytest.raises(ClusterError, match="refuses"),
    ):
        old.jobs()
    assert head.issuer.access_list().member("node", "a").password != before.member("node", "a").password
    job.release()
    assert finish(head, job.id) == [("a", "succeeded")] and len(attempts(head, job.id)) == 1


@pytest.mark.anyio
async def test_an_agent_that_gets_no_renewed_token_in_time_kills_its_tasks(head, tmp_path, monkeypatch):
    address, stopped = head.login("node", "late"), []
    monkeypatch.setattr(refused_node, "RENEWAL_S", -1)
    monkeypatch.setattr(refused_node, "stop_keeper", stopped.append)

    async def agent(_):
        await anyio.to_thread.run_sync(head.issuer.renew_member, "node", "late", None)
        await anyio.sleep_forever()

    with pytest.raises(ClusterError, match="its tasks are stopped"):
        await refused_node.run_while_admitted(agent, address, tmp_path)
    assert stopped == [tmp_path]
