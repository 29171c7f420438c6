"""Translates a Kubernetes workload, such as a Job or a Pod: how many pods there are, and for how long."""

from typing import Any

from bidwire.jobfile.foreign.cron_job import translate_schedule
from bidwire.jobfile.foreign.given import Given
from bidwire.jobfile.foreign.objects import Objects
from bidwire.jobfile.foreign.pod import translate_pod
from bidwire.jobfile.foreign.unsupported import Unsupported, refusal, seconds
from bidwire.manifests.field import Field, File
from bidwire.manifests.kubernetes import objects
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import MAX_RETRIES, MAX_TASKS
from bidwire_shared.model.units import quoted

# Each kind that we read, with the restart policies that Kubernetes allows its pods.
_POLICIES = {
    "job": ("Never", "OnFailure"),
    "cronjob": ("Never", "OnFailure"),
    "pod": ("Always", "Never", "OnFailure"),
    "deployment": ("Always",),
    "replicaset": ("Always",),
    "replicationcontroller": ("Always",),
    "daemonset": ("Always",),
}
_OTHER_WORKLOADS = ("statefulset", "jobset")
_KINDS = "Job, CronJob, Pod, Deployment or DaemonSet"
_QUEUE = "kueue.x-k8s.io/queue-name"
_DEFAULT_BACKOFF_LIMIT = 6
_ROLLOUT = "selector minReadySeconds revisionHistoryLimit"


def translate(file: File, text: str, given: Given, unsupported: Unsupported) -> dict[str, Any]:
    kind, item, others = _workload(file, text, unsupported)
    unsupported.sift(item, "apiVersion kind metadata spec", "status")
    metadata, spec = item["metadata"], item["spec"]
    _sift_metadata(metadata, unsupported)
    document: dict[str, Any] = {
        "name": metadata["name"].text() or metadata["generateName"].text().rstrip("-")
    }
    owners = [] if kind == "pod" else [metadata]
    if kind == "cronjob":
        with unsupported.part():
            document |= translate_schedule(spec, given, unsupported)
        template = unsupported.sift(spec["jobTemplate"], "metadata spec")
        _sift_metadata(template["metadata"], unsupported)
        kind, spec, owners = "job", template["spec"], [*owners, template["metadata"]]
    pod = item if kind == "pod" else unsupported.sift(spec["template"], "metadata spec")
    if pod is not item:
        _sift_metadata(pod["metadata"], unsupported)
    is_indexed = kind == "job" and spec["completionMode"].text().lower() == "indexed"
    with unsupported.part():
        document |= translate_pod(owners, pod, document["name"], is_indexed, others, given, unsupported)
    others.leave_out_unused(unsupported)
    policy = pod["spec"]["restartPolicy"]
    if policy.text().lower() not in ("", *map(str.lower, _POLICIES[kind])):
        unsupported.add(
            policy.error(f"a {item['kind'].text()}'s policy is {' or '.join(_POLICIES[kind])}: change it")
        )
    match kind:
        case "pod":
            document |= _pod(policy, unsupported)
        case "job":
            # Kueue has its jobs submitted suspended, and starts them when there is room.
            if spec["suspend"].flag() and not any(
                owner[part][_QUEUE] for owner in owners for part in ("labels", "annotations")
            ):
                unsupported.refuse(spec["suspend"], "a job starts when it is submitted, or with --after")
            document |= _job(spec, is_indexed, document.get("timeout", ""), unsupported)
        case "daemonset":
            unsupported.sift(spec, "template", f"{_ROLLOUT} updateStrategy")
            document["type"] = "daemon"
        case _:
            harmless = f"{_ROLLOUT} strategy progressDeadlineSeconds"
            unsupported.sift(
                spec, "template replicas", harmless, {"paused": "a job starts when it is submitted"}
            )
            document |= {"type": "service", "count": _pods(spec["replicas"])}
    return document


def _workload(file: File, text: str, unsupported: Unsupported) -> tuple[str, Field, Objects]:
    found, others = [], []
    for kind, item in objects(file, text):
        if kind.lower() in _POLICIES:
            found.append((kind.lower(), item))
        elif kind.lower() in _OTHER_WORKLOADS or kind.endswith("Job"):
            raise refusal(item["kind"], f"write the {kind[:60]} as a {_KINDS}")
        else:
            others.append((kind, item))
    if not found:
        kinds = ", ".join(quoted(kind) for kind, _ in others[:5]) or "nothing"
        raise InputError(f"{file.name}: there is no {_KINDS} in it, but {kinds}")
    if len(found) > 1:
        unsupported.add(found[1][1].error("a second job starts here: keep one job in a file"))
    kind, item = found[0]
    if "volcano.sh" in item["apiVersion"].text():
        raise refusal(item["apiVersion"], "write it as a batch/v1 Job, with one template")
    return kind, item, Objects(others, item["metadata"]["namespace"].text())


def _sift_metadata(metadata: Field, unsupported: Unsupported) -> None:
    harmless = (
        "labels uid resourceVersion generation creationTimestamp ownerReferences finalizers managedFields"
        " selfLink"
    )
    unsupported.sift(metadata, "name generateName namespace annotations", harmless)
    if metadata["namespace"].text() not in ("", "default"):
        unsupported.leave_out(metadata["namespace"].name)


def _pods(field: Field, default: int = 1) -> int:
    if not (count := field.count(MAX_TASKS, default)):
        raise refusal(field, "a job has at least one task")
    return count


def _pod(policy: Field, unsupported: Unsupported) -> dict[str, Any]:
    match policy.text().lower():
        case "never":
            return {}
        case "onfailure":
            unsupported.change(policy, f"a task is tried again at most {MAX_RETRIES:,} times")
            return {"retries": MAX_RETRIES}
        case "":
            unsupported.change(
                policy, "it defaults to Always, so this is a service: write Never to run it once"
            )
    return {"type": "service"}


def _job(spec: Field, is_indexed: bool, pod_timeout: str, unsupported: Unsupported) -> dict[str, Any]:
    unsupported.sift(
        spec,
        "template completions parallelism completionMode backoffLimit backoffLimitPerIndex"
        " activeDeadlineSeconds suspend podFailurePolicy maxFailedIndexes",
        "selector manualSelector ttlSecondsAfterFinished podReplacementPolicy managedBy",
        {"successPolicy": "a job succeeds when all of its tasks have"},
    )
    unsupported.change_if_set(
        spec["podFailurePolicy"], "every failure uses a retry, but a lost node does not"
    )
    unsupported.change_if_set(spec["maxFailedIndexes"], "the other tasks go on, however many fail")
    if not is_indexed and (mode := spec["completionMode"]).text().lower() not in ("", "nonindexed"):
        raise mode.error(f"{quoted(mode.text())} is not a mode: write Indexed or NonIndexed")
    at_once = _pods(spec["parallelism"])
    count = _pods(spec["completions"], at_once)
    limit = spec["backoffLimitPerIndex"] or spec["backoffLimit"]
    retries = limit.count(MAX_RETRIES, _DEFAULT_BACKOFF_LIMIT)
    if count > 1 and not spec["backoffLimitPerIndex"]:
        unsupported.change(
            limit, f"each task has {retries} retries of its own, and goes on when another fails"
        )
    if spec["backoffLimitPerIndex"] and spec["backoffLimit"]:
        unsupported.leave_out(spec["backoffLimit"].name)
    if (deadline := seconds(spec["activeDeadlineSeconds"])) and (count > 1 or retries):
        unsupported.change(spec["activeDeadlineSeconds"], "it limits each attempt, not the whole job")
    return {
        "count": count,
        # Only a sweep fills in {{index}}, which JOB_COMPLETION_INDEX needs.
        "matrix": {"completion": range(count)} if is_indexed else None,
        "max_running": at_once if at_once < count else None,
        "retries": retries,
        "timeout": min(filter(None, (deadline, pod_timeout)), key=lambda text: int(text[:-1]), default=""),
    }
