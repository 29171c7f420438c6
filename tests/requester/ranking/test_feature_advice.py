"""A node that lacks a storage is told with the flag that opens it."""

from types import SimpleNamespace

import pytest

from bidwire_requester.ranking.features import rank_feature
from bidwire_requester.ranking.ranker import History
from bidwire_shared.model.node_info import Features


@pytest.mark.parametrize(
    ("storage", "flag"), [("local", "--allow-path"), ("http", "--allow-url"), ("s3", "--allow-url")]
)
def test_the_advice_names_the_flag(storage, flag):
    job, node = (SimpleNamespace(features=Features(storages=(name,))) for name in (storage, "upload"))
    assert f"the node with {flag}" in rank_feature("storages", job, node, History()).advice
