"""The providers through the driver: real commands, real agents, and moto's EC2 server on loopback."""

import base64
import contextlib
import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs

import pytest

from bidwire_requester.autoscale.driver import Driver
from bidwire_requester.autoscale.providers import Order, ec2, local
from bidwire_requester.provider_calls import Launch, ListInstances, Sighting, Terminate
from bidwire_requester.server.config_file import load_config
from bidwire_shared.transport.address import Address
from tests.cluster import processes_under, until
from tests.e2e.scene import is_gone

pytestmark = pytest.mark.anyio

LIST, LAUNCH = ListInstances("c1", "p"), Launch("c1", "p", "p-1")
SECRET = "token-of-p-1"


class Issuer:
    def __init__(self):
        self.admitted = set()

    def admit(self, node):
        self.admitted.add(node)
        return {"BIDWIRE_TOKEN": f"token-of-{node}"}

    def revoke(self, node):
        self.admitted.discard(node)


@contextlib.asynccontextmanager
async def driven(folder, issuer=None, url="nats://boss:requester-password@127.0.0.1:1", **keys):
    """Gives a function from a call to its answer."""
    lines = [f"{key} = {json.dumps(value)}" for key, value in keys.items()]
    (folder / "requester.toml").write_text("\n".join(["[pools.p.autoscale]", "max = 1", *lines]))
    yield Driver(load_config(folder / "requester.toml"), Address(url), issuer).answer


def commands(folder, issuer=None, **keys):
    return driven(
        folder, issuer, provider="command", **dict.fromkeys(["list", "launch", "terminate"], "true") | keys
    )


async def test_commands_get_their_request_on_stdin_and_the_node_its_own_credentials(tmp_path, monkeypatch):
    monkeypatch.setenv("BIDWIRE_NATS_PASSWORD", "requester-password")
    issuer, launch = Issuer(), """cat >> asked; env > env; sleep 30 & echo $! >> left; echo '{"id": 77}'"""
    async with commands(tmp_path, issuer, launch=launch, terminate="cat >> asked") as ask:
        assert (await ask(LAUNCH)).sightings == (await ask(LAUNCH)).sightings == (Sighting("p-1", "77"),)
        assert issuer.admitted == {"p-1"}
        assert (await ask(Terminate("c1", "p", "p-1", ("77",)))).error is None
    for pid in (tmp_path / "left").read_text().split():
        os.kill(int(pid), 9)  # It raises if what the command left in the background was killed.
    first, repeat, last = map(json.loads, (tmp_path / "asked").read_text().splitlines())
    assert first == repeat
    assert first["env"] == {"BIDWIRE_TOKEN": SECRET}
    assert first["arguments"] == ["node", "--name=p-1", "--pool=p", "--cpu=1"]
    assert last == {
        "version": 1,
        "cluster": "c1",
        "pool": "p",
        "action": "terminate",
        "node": "p-1",
        "id": "77",
    }
    assert not issuer.admitted
    assert "requester-password" not in (tmp_path / "env").read_text()


async def test_without_a_door_another_machine_gets_the_address_but_not_the_password(tmp_path):
    async with commands(tmp_path, launch="cat > asked") as ask:
        await ask(LAUNCH)
    env = json.loads((tmp_path / "asked").read_text())["env"]
    assert env == {"BIDWIRE_URL": "nats://127.0.0.1:1", "BIDWIRE_PREFIX": "bidwire"}


async def test_a_listing_may_give_states_and_times(tmp_path):
    one = {
        "node": "p-1",
        "id": "i",
        "state": "stopped",
        "started_at": 5,
        "stopped_at": "1970-01-01T00:01:00Z",
    }
    async with commands(tmp_path, list=["echo", json.dumps([one | {"zone": "x"}])]) as ask:
        assert (await ask(LIST)).sightings == (Sighting("p-1", "i", "stopped", 5, 60),)


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("true", "it printed nothing"),
        ("echo '[]'; echo quota >&2; exit 3", "it exited with 3: quota"),
        ("kill -9 $$", "killed by signal 9"),
        ("echo Welcome; echo '[]'", "did not print the JSON"),
        ("echo null", "Expected `array`, got `null`"),
        ("""echo '[{"id": "i"}]'""", "missing required field `node`"),
        ("""echo '[{"node": "n", "id": "i", "state": "UP"}]'""", "`$[0].state`"),
        ("""echo '[{"node": "n", "id": "i", "started_at": 1e300}]'""", "`$[0].started_at`"),
        ("printf '\\377'", "did not print the JSON"),
        ("head -c 17000000 /dev/zero; sleep 30", "more than the limit of 16MiB"),
        ("printf '\\033[2Jx' >&2; false", "\\x1b[2Jx"),
    ],
)
async def test_nonsense_is_an_error_and_never_an_empty_listing(tmp_path, command, said):
    async with commands(tmp_path, list=command) as ask:
        assert said in (await ask(LIST)).error


async def test_a_command_that_hangs_is_killed_with_its_children(tmp_path):
    async with commands(tmp_path, list="sleep 60 & echo $! > pid; wait", call_timeout="1s") as ask:
        assert "no answer within 1s" in (await ask(LIST)).error
    until(lambda: is_gone(int((tmp_path / "pid").read_text())))


async def test_a_secret_that_a_command_echoes_is_hidden_and_a_failed_termination_still_revokes(tmp_path):
    issuer = Issuer()
    async with commands(tmp_path, issuer, launch="cat >&2; false", terminate="false") as ask:
        error = (await ask(LAUNCH)).error
        assert '"BIDWIRE_TOKEN":"(hidden)"' in error
        assert (await ask(Terminate("c1", "p", "p-1", ("i",)))).error
    assert not issuer.admitted


async def test_a_local_agent_is_launched_once_and_stop_all_ends_it(tmp_path, bidwire_home, nats_server):
    try:
        async with driven(tmp_path, url=nats_server.url, provider="local") as ask:
            [first], [repeat] = (await ask(LAUNCH)).sightings, (await ask(LAUNCH)).sightings
            assert first[:3] == repeat[:3] == ("p-1", "p-1", "running")
            assert (await ask(LIST)).sightings == (first,)
            [state] = local.state_folders(bidwire_home)
            until((state / "keeper" / "lock").exists, "its keeper")
            local.stop_all(bidwire_home)
            until(lambda: not processes_under(state), "its processes to end")
            [stopped] = (await ask(LIST)).sightings
            assert stopped.detail == "its cluster was taken down"
            assert (stopped.phase, stopped.started_at < stopped.stopped_at <= time.time()) == (
                "stopped",
                True,
            )
            assert (await ask(Terminate("c1", "p", "p-1", ("p-1",)))).error is None
            assert (await ask(LIST)).sightings == ()
    finally:
        local.stop_all(bidwire_home)


@pytest.fixture
def aws(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
        monkeypatch.setenv(f"AWS_{name}", "testing")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return {"provider": "ec2", "region": "eu-west-1", "image": "ami-12345678", "instance_type": "g4dn.xlarge"}


@pytest.fixture
def moto_url(aws, monkeypatch):
    monkeypatch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


async def test_ec2_launches_tagged_spot_instances_lists_them_in_pages_and_terminates(
    tmp_path, aws, moto_url, monkeypatch
):
    import boto3

    monkeypatch.setattr(ec2, "PAGE_SIZE", 5)
    client = boto3.Session().client("ec2", "eu-west-1", endpoint_url=moto_url)
    for cluster, pool in ("c2", "p"), ("c1", "other"):
        tags = {"bidwire:cluster": cluster, "bidwire:pool": pool, "bidwire:node": "p-99"}
        tagged = [{"ResourceType": "instance", "Tags": [{"Key": k, "Value": v} for k, v in tags.items()]}]
        client.run_instances(ImageId=aws["image"], MinCount=1, MaxCount=1, TagSpecifications=tagged)
    async with driven(tmp_path, Issuer(), endpoint_url=moto_url, spot=True, **aws) as ask:
        launched = [(await ask(Launch("c1", "p", f"p-{n}"))).sightings[0] for n in range(1, 7)]
        assert sorted((await ask(LIST)).sightings) == launched
        first = launched[0].id
        described = client.describe_instances(InstanceIds=[first])["Reservations"][0]["Instances"][0]
        assert (described["InstanceType"], described["InstanceLifecycle"]) == ("g4dn.xlarge", "spot")
        data = client.describe_instance_attribute(InstanceId=first, Attribute="userData")["UserData"]["Value"]
        assert (
            f"export BIDWIRE_TOKEN={SECRET}\nexec bidwire node --name=p-1" in base64.b64decode(data).decode()
        )

        client.stop_instances(InstanceIds=[launched[1].id])
        assert (await ask(Terminate("c1", "p", "p-1", ("i-0123456789abcdef0", first)))).error is None
        ended, stopped, *others = sorted((await ask(LIST)).sightings)
    assert (ended.phase, stopped.phase, others) == ("terminated", "stopped", launched[2:])
    assert ended.started_at <= ended.stopped_at <= time.time()


@contextlib.contextmanager
def scripted_ec2(*answers):
    """For what moto never does. Gives its address and the requests that it got."""
    requests, left = [], list(answers)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode()))
            status, body = left.pop(0)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server, ThreadPoolExecutor() as thread:
        thread.submit(server.serve_forever, 0.01)
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def refusal(status, code):
    return (
        status,
        f"<Response><Errors><Error><Code>{code}</Code><Message>no</Message></Error></Errors></Response>",
    )


async def test_ec2_repeats_a_throttled_or_failed_launch_with_the_same_token_and_parameters(tmp_path, aws):
    state = "<instanceState><name>pending</name></instanceState><launchTime>2026-01-01T00:00:00Z</launchTime>"
    made = 200, f"<R><instancesSet><item><instanceId>i-1</instanceId>{state}</item></instancesSet></R>"
    answers = refusal(400, "InstanceLimitExceeded"), refusal(503, "RequestLimitExceeded"), made, made
    with scripted_ec2(*answers) as (url, requests):
        async with driven(tmp_path, Issuer(), endpoint_url=url, **aws) as ask:
            assert "InstanceLimitExceeded" in (await ask(LAUNCH)).error
            assert (await ask(LAUNCH)).sightings[0][:3] == ("p-1", "i-1", "running")
        async with driven(tmp_path, Issuer(), endpoint_url=url, **aws) as ask:
            await ask(Launch("c1", "p", "p-2"))
    assert requests[0] == requests[1] == requests[2]
    assert requests[0]["ClientToken"] != requests[3]["ClientToken"]
    assert len(requests[0]["ClientToken"][0]) <= 64


async def test_ec2_gives_no_part_of_a_listing_whose_later_page_fails(tmp_path, aws):
    page = 200, "<R><reservationSet/><nextToken>more</nextToken></R>"
    with scripted_ec2(page, refusal(403, "UnauthorizedOperation")) as (url, requests):
        async with driven(tmp_path, endpoint_url=url, **aws) as ask:
            assert "UnauthorizedOperation" in (await ask(LIST)).error
    assert requests[1]["NextToken"] == ["more"]


def test_user_data_starts_the_agent_with_every_value_as_text(tmp_path):
    """The script runs with /etc moved here, and with a systemctl that starts the unit's command."""
    odd = 'it\'s $(touch ran) `touch ran` %s \\n"{}"'
    programs = {
        "systemctl": f'exec $(sed -n "s/^ExecStart=//p" {tmp_path}/etc/systemd/system/$3)',
        "agent": 'printf "%s\\n" "$BIDWIRE_TOKEN" "$@"',
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "etc/systemd/system").mkdir(parents=True)
    script = ec2.user_data(
        Order("n", "", ["node", f"--label=a={odd}"], {"BIDWIRE_TOKEN": odd}), "agent", "echo 'up'"
    )
    (tmp_path / "user-data").write_text(script.replace("/etc/", f"{tmp_path}/etc/"))
    env = {"PATH": f"{tmp_path}:{os.defpath}"}
    said = subprocess.check_output(["sh", "user-data"], cwd=tmp_path, env=env, text=True)
    assert said.splitlines() == ["up", odd, "node", f"--label=a={odd}"]
    assert not (tmp_path / "ran").exists()
    assert (tmp_path / "etc/bidwire/start-node").stat().st_mode & 0o077 == 0
