"""Translates a Bacalhau job, in today's form with Tasks or in the older one with a Spec."""

import math
from typing import Any

from bidwire.jobfile.foreign.bacalhau_files import Source, output_of, publisher_of, read_source, source_of
from bidwire.jobfile.foreign.bacalhau_task import (
    add_own_variables,
    check_network,
    engine_of,
    needs_of,
    read_variables,
)
from bidwire.jobfile.foreign.environment import Environment
from bidwire.jobfile.foreign.given import Given
from bidwire.jobfile.foreign.plain_fields import plain_fields
from bidwire.jobfile.foreign.templates import with_variables
from bidwire.jobfile.foreign.unsupported import Unsupported, only, refusal, required, seconds
from bidwire.manifests.field import Field, File, documents
from bidwire_shared.model.job import MAX_TASKS
from bidwire_shared.wire import MAX_SECONDS


def translate(file: File, text: str, given: Given, unsupported: Unsupported) -> dict[str, Any]:
    job, *others = filter(None, documents(*with_variables(file, text, given, unsupported)))
    if others:
        unsupported.add(others[0].error("a second job starts here: keep one job in a file"))
    if job["Job"]:
        job = unsupported.sift(job, "Job", "State History Executions")["Job"]
    if job["Spec"] and not (job["Spec"]["Engine"] or job["Spec"]["EngineSpec"]):
        raise job.error("a Kubernetes object needs a kind, and a Bacalhau Spec an Engine: add the one meant")
    env = Environment(given, unsupported)
    document = _older_job(job, env, unsupported) if job["Spec"] else _job(job, env, unsupported)
    add_own_variables(document, job["Namespace"].text(), text, env)
    return document | {"env": env.document()}


def _job(job: Field, env: Environment, unsupported: Unsupported) -> dict[str, Any]:
    unsupported.sift(
        job,
        "Name Namespace Type Count Priority Constraints Tasks",
        "Meta Labels Description APIVersion ID State Version Revision CreateTime ModifyTime",
    )
    if job["Namespace"].text() not in ("", "default"):
        unsupported.leave_out(job["Namespace"].name)
    task = unsupported.sift(
        only(job["Tasks"], "task", unsupported),
        "Name Engine Env InputSources ResultPaths Publisher Resources Network Timeouts Constraints",
        "Meta Labels Description",
    )
    engine = unsupported.sift(task["Engine"], "Type Params")
    is_module = engine["Type"].text().lower() == "wasm"
    document: dict[str, Any] = {
        **plain_fields(
            env.given,
            unsupported,
            name=task["Name"] if job["Name"].is_empty() else job["Name"],
            type=job["Type"],
            priority=job["Priority"],
        ),
        "outputs": unsupported.each(task["ResultPaths"], lambda item: output_of(item, unsupported)),
    }
    sources = unsupported.each(task["InputSources"], lambda item: source_of(item, is_module, unsupported))
    with unsupported.part():
        document |= engine_of(engine["Type"], engine["Params"], sources, env, unsupported)
    read_variables(task["Env"], env, unsupported, of_node=True)
    with unsupported.part():
        document["count"] = _count(job["Count"], document.get("type", ""), unsupported)
    with unsupported.part():
        check_network(task["Network"], is_module, unsupported)
    with unsupported.part():
        publisher = unsupported.sift(task["Publisher"], "Type Params")
        document["publish"] = publisher_of(publisher["Type"], publisher["Params"], unsupported)
    with unsupported.part():
        document |= _timeouts(task["Timeouts"], unsupported)
    return document | needs_of(
        task["Resources"], [*job["Constraints"], *task["Constraints"]], env, unsupported
    )


def _count(field: Field, kind: str, unsupported: Unsupported) -> int | None:
    count = field.count(MAX_TASKS, default=1)
    if kind.lower() in ("ops", "daemon"):
        if count > 1:
            unsupported.change(field, "it is left out, since the job has one task on each matching node")
        return None
    if not count:
        raise refusal(field, "Bacalhau runs nothing for a Count of 0, so write 1 or more to run the job")
    if count == 1:
        return None
    unsupported.change(field, "tasks may share a node")
    return count


def _timeouts(field: Field, unsupported: Unsupported) -> dict[str, str]:
    unsupported.sift(field, "ExecutionTimeout QueueTimeout TotalTimeout")
    if total := seconds(field["TotalTimeout"]):
        unsupported.change(field["TotalTimeout"], "it limits the wait and each attempt apart, not their sum")
    return {
        "timeout": seconds(field["ExecutionTimeout"]) or total,
        "queue_timeout": seconds(field["QueueTimeout"]) or total,
    }


def _older_job(job: Field, env: Environment, unsupported: Unsupported) -> dict[str, Any]:
    spec = unsupported.sift(
        unsupported.sift(job, "APIVersion Spec", "Metadata Status")["Spec"],
        "Engine EngineSpec Docker Publisher PublisherSpec Resources Network Timeout Inputs Outputs"
        " NodeSelectors Deal",
        "Verifier Annotations DoNotTrack Language Wasm",
        {
            "Sharding": "give each task its own input with a sweep (--each-line)",
            "Contexts": "list them in Inputs",
        },
    )
    document: dict[str, Any] = {
        "outputs": unsupported.each(
            spec["Outputs"], lambda item: output_of(item, unsupported, "StorageSource")
        )
    }
    sources = unsupported.each(spec["Inputs"], lambda item: _older_source(item, unsupported))
    with unsupported.part():
        engine = unsupported.sift(spec["EngineSpec"], "Type Params")
        kind = engine["Type"] if engine["Type"].text() else spec["Engine"]
        if kind.text().lower() == "wasm":
            raise refusal(kind, "write a module's job in today's form, with Tasks")
        document |= engine_of(kind, engine["Params"] or spec["Docker"], sources, env, unsupported)
    with unsupported.part():
        deal = unsupported.sift(spec["Deal"], "Concurrency TargetingMode", "Confidence MinBids")
        document["type"] = (
            "ops" if deal["TargetingMode"].flag() or deal["TargetingMode"].text() == "all" else ""
        )
        document["count"] = _count(deal["Concurrency"], document["type"], unsupported)
    with unsupported.part():
        check_network(spec["Network"], False, unsupported)
    with unsupported.part():
        publisher = unsupported.sift(spec["PublisherSpec"], "Type Params")
        document["publish"] = publisher_of(
            publisher["Type"] or spec["Publisher"], publisher["Params"], unsupported
        )
    with unsupported.part():
        if timeout := math.ceil(spec["Timeout"].quantity(MAX_SECONDS)):
            document["timeout"] = f"{timeout}s"
    return document | needs_of(spec["Resources"], list(spec["NodeSelectors"]), env, unsupported)


def _older_source(item: Field, unsupported: Unsupported) -> Source:
    kind, target, own = item["StorageSource"], required(item["Path"]), "StorageSource Name Path"
    if kind.text().lower() == "s3":
        return read_source(kind, unsupported.sift(item, f"{own} S3")["S3"], target, False, unsupported)
    return read_source(kind, item, target, False, unsupported, own)
