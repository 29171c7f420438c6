"""Jobs that a test runs through one client, which is far quicker than a command each."""

import os
import time
from unittest import mock

import pytest

import bidwire
from bidwire_shared.model.job import Input, JobSpec
from tests.cluster import PATIENCE_S, until


def inline(target, data=b"data\n"):
    return Input(target=target, data=data)


class Errands:
    """`defaults` are fields of every job."""

    def __init__(self, cluster, client):
        self.cluster, self.client, self.defaults = cluster, client, {}

    def add_node(self, name, *flags, engines=("process",)):
        """Its state folder is `state(name)`."""
        engine_flags = [f"--engine={engine}" for engine in engines]
        return self.cluster.add_node(name, "--cpu=8", "--state-dir", self.state(name), *engine_flags, *flags)

    def state(self, node):
        return self.cluster.folder / f"state-{node}"

    def submit(self, script=None, **fields):
        shell = {"command": (script,), "shell": True} if script else {}
        return self.client.submit(JobSpec(**self.defaults | shell | fields))

    def end(self, job):
        """The only attempt of its only task."""
        [task] = job.wait(PATIENCE_S).tasks
        [attempt] = task.attempts
        return attempt

    def printed(self, job, text):
        until(lambda: text in job.stdout().decode(), f"the task to print {text}")

    def results(self, job):
        folder = self.cluster.work / f"results-{time.monotonic_ns()}"
        job.get(folder)
        files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
        return {str(p.relative_to(folder)): p.read_text() for p in files if p.name != ".bidwire.json"}

    def leftovers(self, node):
        state = self.state(node)
        return [
            path
            for name in ("staged", "work", "keeper/logs", "keeper/trash")
            for path in state.glob(f"{name}/*")
        ]

    def wait_until_tidy(self, node):
        until(lambda: not self.leftovers(node), f"{node} to remove what its tasks left")


@pytest.fixture(scope="module")
def errands(module_cluster):
    """A requester, and no node yet."""
    module_cluster.start_requester()
    with mock.patch.dict(os.environ, module_cluster.env):
        client = bidwire.Client(patience_s=PATIENCE_S).__enter__()
    yield Errands(module_cluster, client)
    client.close()
