"""Fixtures and settings for every test."""

import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.cluster import cluster, module_cluster  # noqa: F401
from tests.nats_server import NatsServer

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# A shell starts a background job with SIGINT ignored, and the tests' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Likewise under nohup. A handler, unlike SIG_IGN, is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

# Done on import, so that fixtures of any scope are covered too.
_KEPT = ("BIDWIRE_NATS_SERVER", "BIDWIRE_TEST_RUNTIME")
for _name in [name for name in os.environ if name.startswith("BIDWIRE_") and name not in _KEPT]:
    del os.environ[_name]
# No test may reach a container daemon that it did not start, unless BIDWIRE_TEST_RUNTIME says so.
os.environ["DOCKER_HOST"] = "unix:///nonexistent/docker.sock"


@pytest.fixture(autouse=True, scope="session")
def _home_of_the_run(tmp_path_factory):
    os.environ["BIDWIRE_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(autouse=True)
def bidwire_home(_home_of_the_run, tmp_path_factory, request, monkeypatch):
    """A BIDWIRE_HOME for this test alone, which does not exist yet."""
    path = tmp_path_factory.getbasetemp() / "homes" / f"{hash(request.node.nodeid) % 16**10:x}"
    monkeypatch.setenv("BIDWIRE_HOME", str(path))
    return path


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture
def nats_server(tmp_path_factory):
    """An open server with `url`, `kill()`, and `start()` to bring it back on the same port and store."""
    server = NatsServer(tmp_path_factory.mktemp("nats"))
    server.start()
    yield server
    server.kill()
