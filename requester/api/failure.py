"""How a job failed, in words that name the cause."""

from requester.kinds.batch import agreeing_groups
from requester.state.entities import Attempt, Job, Task
from shared.units import plural


def cause_of(attempt: Attempt) -> str:
    if attempt.error:
        return f"{attempt.error} (on {attempt.node})"
    return f"exit code {attempt.exit_code} on {attempt.node}"


def failure_of(job: Job) -> str:
    index = job.last_failed
    if index is None or job.task_state(index) != "failed":
        failed = (index for index, task in job.tasks.items() if task.state == "failed")
        index = job.expired[0][0] if job.expired else next(failed)
    cause = _task_failure(job, job.tasks[index]) if index in job.tasks else job.expiry
    if job.count == 1:
        return cause
    return f"{job.counts['failed']:,} of {job.count:,} tasks failed; task {index}: {cause}"


def _task_failure(job: Job, task: Task) -> str:
    if task.given_up:
        return f"{task.given_up} ({task.node})" if task.node else task.given_up
    if accepted := task.accepted():
        return cause_of(accepted)
    assert task.vote and job.spec.verify
    replicas = task.after(task.vote.since)
    groups = agreeing_groups(replicas)
    found = []
    if groups:
        nodes = "; ".join(" and ".join(replica.node for replica in group) for group in groups)
        results = plural(len(groups), "different result" if groups[1:] else "result")
        found.append(f"they gave {results} ({nodes})")
    if silent := [replica for replica in replicas if not any(replica in group for group in groups)]:
        found.append(f"{len(silent)} gave no result ({cause_of(silent[-1])})")
    wanted = f"{job.spec.verify.agree} of {job.spec.verify.replicas} replicas must agree, with no tie"
    return f"verification failed: {wanted}, but {', and '.join(found)}"
