import asyncio
import re
import threading
import urllib.request
from unittest import mock

import pytest
from prometheus_client.parser import text_string_to_metric_families

from bidwire_requester.api.use import take_report
from bidwire_requester.output import Output
from bidwire_requester.server import metrics as metrics_module
from bidwire_requester.server.metrics import Metrics
from bidwire_shared.errors import InputError
from bidwire_shared.model.resources import Resources
from bidwire_shared.model.usage import GpuUse, Sample, Usage
from bidwire_shared.pricing.fragmentation import Classifier
from bidwire_shared.protocol.messages import Measured, UseReport
from tests.cluster import PATIENCE_S, until
from tests.e2e import scene
from tests.faults.scenario import job, node
from tests.nats_cluster import free_ports
from tests.places import ROOT
from tests.requester.test_decisions import FOREVER, cluster, submit

DOCS = ROOT / "docs" / "reference" / "metrics.md"


def page(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=PATIENCE_S) as answer:
        return answer.read().decode()


def scrape(port):
    """Each sample by its name without the prefix, followed by its label's value if it has one."""
    return {
        " ".join([sample.name.removeprefix("bidwire_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(page(port))
        for sample in family.samples
        if sample.name.startswith("bidwire_")
    }


def served(world, look=scrape, *outputs):
    async def serve():
        metrics = Metrics("127.0.0.1", 0)
        try:
            metrics.watch(world and world.leader.machine.cluster)
            for output in outputs:
                metrics.observe(output)
            return await asyncio.to_thread(look, metrics.port)
        finally:
            metrics.close()

    return asyncio.run(serve())


def busy_world():
    world = cluster(node("a", gpus=2), node("b"))
    submit(world, job(FOREVER, resources=Resources(500, gpu_milli=600), count=5))
    return world


def test_gauges_show_the_queue_the_nodes_and_the_gpus():
    expected = {
        "leader": 1,
        "tasks running": 2,
        "tasks queued": 3,
        "queued_jobs": 1,
        "nodes ready": 2,
        "nodes lost": 0,
        "gpus": 2,
        "gpus_allocated": 1.2,
        "gpus_idle q2_lack_gpu": 0.8,
        "gpus_idle q3_satisfied": 0,
        "gpus_fragmented": 0.8,
    }
    found = served(busy_world())
    assert {name: found[name] for name in expected} == expected


def test_each_owner_has_holdings_a_queue_and_hours():
    world = busy_world()
    [owner] = world.leader.machine.cluster.state.unfinished
    with mock.patch.object(metrics_module.time, "time", lambda: 1.8e9 + 3600):
        found = served(world)
    assert (found[f"owner_gpus {owner}"], found[f"owner_cpus {owner}"]) == (1.2, 1)
    assert (found[f"owner_tasks {owner} running"], found[f"owner_tasks {owner} queued"]) == (2, 3)
    assert found[f"owner_gpu_hours_total {owner}"] == pytest.approx(1.2, rel=0.01)
    assert found[f"owner_preemptions_total {owner}"] == 0


def test_a_lost_node_and_its_gpus_leave_the_totals():
    world = busy_world()
    world.cut_off.add(world.machines[0])
    world.run(world.config.lost_after_s * 2)
    found = served(world)
    assert [found[name] for name in ("nodes lost", "nodes ready", "gpus", "gpus_allocated")] == [1, 1, 0, 0]


def test_a_standby_says_so_and_reports_no_gauges_of_the_cluster():
    found = served(None)
    assert (found["leader"], found["responsive"]) == (0, 1)
    assert not [name for name in found if name.startswith(("tasks", "nodes", "gpus"))]


def test_events_are_counted_and_add_no_series():
    world = busy_world()
    output = Output(bids=world.bids, waits=[0.5, 40], auction_times=[0.002], declines=["disk", "disk", "new"])
    quiet, found = served(world), served(world, scrape, output)
    assert found.keys() == quiet.keys()
    assert found["bid_events_total awarded"] == 1
    assert [found[f"declines_total {reason}"] for reason in ("disk", "busy", "other")] == [2, 0, 1]
    assert (found["queue_wait_seconds_bucket 30.0"], found["queue_wait_seconds_sum"]) == (1, 40.5)
    assert found["auction_seconds_count"] == 1


def test_the_loop_goes_on_while_a_scrape_works(monkeypatch):
    world, working, go_on = busy_world(), threading.Event(), threading.Event()
    classes = Classifier.classes

    def slowly(*args):
        working.set()
        assert go_on.wait(PATIENCE_S)
        return classes(*args)

    async def serve():
        metrics = Metrics("127.0.0.1", 0)
        metrics.watch(world.leader.machine.cluster)
        scraping = asyncio.create_task(asyncio.to_thread(scrape, metrics.port))
        assert await asyncio.to_thread(working.wait, PATIENCE_S)
        monkeypatch.undo()
        submit(world, job(FOREVER, resources=Resources(500, gpu_milli=400)))
        go_on.set()
        found = [await scraping, await asyncio.to_thread(scrape, metrics.port)]
        metrics.close()
        return [(one["gpus_allocated"], one["gpus_fragmented"] > 0.5) for one in found]

    monkeypatch.setattr(Classifier, "classes", slowly)
    assert asyncio.run(serve()) == [(1.2, True), (1.6, False)]


def test_a_stuck_requester_still_answers_and_says_that_it_is_stuck(monkeypatch):
    monkeypatch.setattr(metrics_module, "_READ_PATIENCE_S", 0.01)

    async def scrape_without_yielding():
        metrics = Metrics("127.0.0.1", 0)
        found = scrape(metrics.port)
        metrics.close()
        return found

    found = asyncio.run(scrape_without_yielding())
    assert found["responsive"] == 0 and "leader" not in found


def test_a_port_in_use_is_refused_with_the_cause():
    async def serve_again(port):
        Metrics("127.0.0.1", port)

    with pytest.raises(InputError, match=r"cannot serve metrics on 127.0.0.1, port \d+: .* in use"):
        served(None, lambda port: asyncio.run(serve_again(port)))


def test_the_docs_list_every_metric_and_no_other():
    names = set(re.findall(r"^# TYPE (bidwire_\w+)", served(cluster(), page), re.MULTILINE))
    assert names == set(re.findall(r"^\| `(bidwire_\w+)`", DOCS.read_text(), re.MULTILINE))


def test_a_real_requester_serves_what_its_cluster_does(module_cluster):
    [port], real = free_ports(1), module_cluster
    real.start_requester("", "--metrics-port", str(port))
    real.add_node("a", "--gpus", "2xT4:16GiB", "--cpu", "4")
    held = scene.Held(real, "--gpu", "0.6", "--count", "3").started(2)
    real.submit("--workdir", str(real.work / "absent"), "--", "true")
    until(lambda: scrape(port)["declines_total workdir"], "a decline")
    found = scrape(port)
    assert [found[name] for name in ("leader", "nodes ready", "gpus", "gpus_allocated")] == [1, 1, 2, 1.2]
    assert (found["tasks running"], found["tasks queued"], found["queued_jobs"]) == (2, 2, 2)
    assert min(found[f"{name}_seconds_count"] for name in ("queue_wait", "auction")) >= 1
    held.release()
    scene.finish(real, held.id)
    assert scrape(port)["gpus_allocated"] == 0


def test_an_owners_use_stands_beside_what_they_hold():
    world = busy_world()
    state = world.leader.machine.cluster
    live = state.state.live["a"]
    running = [
        Measured(seq, Usage(), Sample(0, 250, 100), [GpuUse(attempt.shares[0][0], percent, 7, idle_s)])
        for (seq, attempt), percent, idle_s in zip(live.items(), (3, 90), (61, 0), strict=True)
    ]
    take_report(state, "a", UseReport([*running, Measured(99, Usage(), Sample(0, 9000))]))
    found = {name.partition(" ")[0].removeprefix("owner_"): value for name, value in served(world).items()}
    expected = {"cpus_used": 0.5, "memory_used_bytes": 200, "gpus_used": 0.93, "gpus_idle": 0.6}
    assert {name: found[name] for name in expected} == pytest.approx(expected)
