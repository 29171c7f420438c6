"""`--history` on a real cluster."""

import pytest

import bidwire
from tests.cluster import PATIENCE_S
from tests.e2e.scene import start


def test_an_admin_plans_from_every_owners_jobs_and_a_client_may_not(cluster):
    start(cluster, a="--cpu 1 --trust ada")
    (offers := cluster.work / "offers.csv").write_text(
        "sn,cpu_milli,memory_mib,gpu,price\nbox,1000,1024,0,500\n"
    )
    with bidwire.Client(cluster.login("client", "ada"), patience_s=PATIENCE_S) as ada:
        ada.submit(command=["sleep", "0.3"], count=3).wait(PATIENCE_S)
        with pytest.raises(bidwire.InputError, match="only an admin may replay the history"):
            ada.plan(history="1h", candidates=offers)
    with (
        bidwire.Client(cluster.login("client", "root", admin=True), patience_s=PATIENCE_S) as root,
        pytest.warns(UserWarning, match="the history has only"),
    ):
        assert root.plan(history="1h", candidates=offers) == [bidwire.Purchase("box", 2, 1000, [])]
    (summary,) = cluster.json("simulate", "--history", "1h")
    assert summary["placed"] == 3 and 0.55 < summary["waits"]["max_s"] <= summary["real_waits"]["max_s"]
