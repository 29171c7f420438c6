"""A cluster, and executors on it."""

import contextlib
import os
from unittest import mock

import pytest

import bidwire
from tests.cluster import PATIENCE_S, Cluster
from tests.e2e.errands import Errands


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("cluster"))) as cluster:
        cluster.start_requester('lost_after = "8s"\n[preemption]\nmin_runtime = "0s"\n')
        with mock.patch.dict(os.environ, cluster.env):
            client = bidwire.Client(patience_s=PATIENCE_S)
        with client:
            made = Errands(cluster, client)
            made.add_node("a", "--cpu=64", "--gpus=1xT4:16GiB")
            yield made


@pytest.fixture
def gate(tmp_path):
    """Holds the calls of `held` until it is touched."""
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()


@pytest.fixture
def executor(site, request):
    """Makes executors, whose jobs have the test's name."""
    with contextlib.ExitStack() as stack:

        def make(client=site.client, **options):
            made = bidwire.Executor(client, **{"max_workers": 1, "name": request.node.name[:60]} | options)
            stack.callback(made.terminate_workers)
            return made

        yield make
