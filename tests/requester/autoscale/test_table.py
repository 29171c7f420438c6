import pytest

from bidwire.cli.commands.node import node
from bidwire_node.hardware.inventory import HardwareInventory
from bidwire_node.settings import node_settings
from bidwire_requester.server.config_file import load_config
from bidwire_shared.errors import InputError
from bidwire_shared.model.resources import Device

HEAD = "[pools.gpu.autoscale]\n"
LOCAL = f'{HEAD}provider = "local"\nmax = 8\n'
COMMAND = f'{HEAD}provider = "command"\nmax = 8\nlist = "true"\nlaunch = "true"\n'
EC2 = f'{HEAD}provider = "ec2"\nmax = 8\nregion = "eu-west-1"\nimage = "ami-1"\n'
CLEAN = f"""{LOCAL}min = 1
max_idle = "5m"
max_starting = "2m"
max_disconnected = "1h"
node = {{cpu = 8, memory = "32GiB", disk = "1GB", gpus = ["2xT4:16GiB"], labels = {{zone = "eu", rack = 7}}}}
"""


@pytest.fixture
def load(tmp_path):
    def from_text(text):
        (tmp_path / "requester.toml").write_text(text)
        return load_config(tmp_path / "requester.toml").pools["gpu"]

    return from_text


def test_the_table_is_resolved(load):
    pool = load(CLEAN)
    assert (pool.provider, pool.min, pool.max) == ("local", 1, 8)
    assert (pool.max_idle_s, pool.max_starting_s, pool.max_disconnected_s) == (300, 120, 3600)
    assert (pool.node.hardware.cpu_milli, pool.node.hardware.gpus) == (8000, (Device("T4", 16 << 30),) * 2)


def test_an_agent_with_the_flags_describes_itself_as_was_predicted(load, tmp_path):
    pool = load(CLEAN.replace('"2xT4:16GiB"', '"2xT4:16GiB", "Tesla V100"').replace('"eu"', '"eu west"'))
    flags = node.make_context("node", ["--name=n", *pool.node_flags]).params
    known = {key: flags[key] for key in ("name", "pool", "labels", "cpu", "memory", "disk", "gpus")}
    real = HardwareInventory(node_settings(tmp_path, **known)).info
    assert (real.hardware, real.pool) == (pool.node.hardware, "gpu")
    assert real.labels == pool.node.labels | {"name": "n"}


def test_a_table_typed_otherwise_reads_the_same(load):
    typed = """
    [Pools.gpu.AutoScale]
    Provider = " Local"
    MIN = "1"
    max = 8.0
    max-idle = "5 minutes"
    max_starting = "120S"
    max_disconnected = "60m"
    [Pools.gpu.AutoScale.Node]
    CPU = "8000m"
    memory = "32 Gi"
    disk = "1g"
    gpus = "2 x T4:16GiB"
    labels = ["zone=eu", "rack=7"]
    """
    assert load(typed) == load(CLEAN)


def test_another_machine_detects_its_gpus_and_is_promised_nothing_unstated(load):
    pool = load(EC2 + 'instance_type = "g4dn.xlarge"\nnode = { cpu = 4, gpus = "T4" }')
    assert pool.node_flags == ("--pool=gpu", "--cpu=4")
    assert (pool.node.hardware.memory_bytes, len(pool.node.hardware.gpus)) == (0, 1)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (HEAD + "max = 1", ".provider: it is missing"),
        (HEAD + 'provdier = "local"', ": unknown key 'provdier': did you mean provider"),
        (HEAD + 'provider = "gce"', ".provider: 'gce' is not a provider: choose from local, command, ec2"),
        (HEAD + 'provider = "local"', ".max: it is missing"),
        (LOCAL + "min = 9", ".min: 9 is above max, 8"),
        (LOCAL + "min = -1", ".min: write a whole number"),
        (LOCAL + "max_idle = 20", ".max_idle: the duration 20 has no unit"),
        (LOCAL + 'max_idel = "1m"', ": unknown key 'max_idel': did you mean max_idle"),
        (LOCAL + 'region = "eu-west-1"', ": unknown key 'region'"),
        (LOCAL + "cpu = 8", ": cpu belongs in the node table"),
        (LOCAL + 'lost_after = "1m"', ": lost_after is the requester's own key: move it above"),
        (LOCAL + 'url = "http://x"', ".url: 'http://x' is not a NATS address"),
        (LOCAL + 'env = { "A B" = "1" }', ".env: 'A B' is not a variable's name"),
        (LOCAL + 'node = "large"', ".node: write a table"),
        (LOCAL + "node = { cpus = 2 }", ".node: unknown key 'cpus': did you mean cpu"),
        (LOCAL + "node = { cpu = 0 }", ".node.cpu: it must be above 0"),
        (LOCAL + "node = { memory = 32 }", ".node.memory: the size 32 has no unit"),
        (LOCAL + "node = { gpus = 2 }", ".node.gpus: '2' does not describe GPUs"),
        (LOCAL + "node = { labels = { cuda = [12] } }", ".node.labels.cuda: write the value in quotes"),
        (LOCAL + 'node = { labels = { pool = "x" } }', ".node.labels: the node sets the label pool itself"),
        (
            LOCAL + 'node = { labels = { a = "1, b=2" } }',
            ".node.labels: a node would read '1, b=2' as several",
        ),
        (LOCAL + 'node = { engines = ["docker"] }', ".node.engines: 'docker' is not an engine"),
        (LOCAL + 'node = { allow_paths = ["absent"] }', ".node.allow_paths: '/.*/absent' is not a folder"),
        (COMMAND, ".terminate: it is missing"),
        (COMMAND + 'terminate = ["./absent"]', ".terminate: cannot run './absent'"),
        (COMMAND + "terminate = []", ".terminate: write the program and its arguments"),
        (EC2, ".instance_type: it is missing"),
        (EC2 + 'spot = "perhaps"', ".spot: write true or false"),
        (EC2 + 'tags = { "bidwire:pool" = "x" }', ".tags: 'bidwire:pool' has a reserved prefix"),
        (EC2 + 'endpoint_url = "localhost"', ".endpoint_url: write an address"),
        ("[[pools.gpu.autoscale]]", ": write a table"),
    ],
)
def test_a_mistake_is_refused_with_its_key(load, text, said):
    with pytest.raises(InputError, match=rf"requester\.toml: pools\.gpu\.autoscale{said}"):
        load(text)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('[pools.autoscale]\nprovider = "local"', "the pool's name is missing"),
        ('[pools.gpu]\nprovider = "local"', "pools.gpu: unknown key 'provider': the keys are autoscale"),
        ('[pool.gpu.autoscale]\nprovider = "local"', "did you mean pools"),
    ],
)
def test_a_wrong_header_is_refused(load, text, said):
    with pytest.raises(InputError, match=said):
        load(text)
