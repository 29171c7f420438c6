"""What `bidwire` exports. A change here breaks users' programs."""

import inspect
import subprocess
import sys
import typing

import msgspec
import pytest

import bidwire

NAMES = """
Amounts AsyncClient AsyncForward AsyncJob AsyncStream AttemptUsage AttemptView AuditEntry AutoscaleView
BidEvent BidwireError BrokenExecutorError Change CheckpointView Client ClusterError Executor Explanation
Finding Forward Fragmentation GitState GpuHolder GpuShare GpuView Input InputError InstanceView Job JobSpec
JobStatus JobStorage JobSummary ListedJob LogPiece MemberView MetricPoint Mount NodeUse NodeVerdict NodeView
Notification Origin OwnerStorage OwnerUsage PoolShare PoolView Preemption Producer Purchase Requirements
Resources Route SecretView Series StoppedTask Storage Stream StreamPiece StreamResult TaskView
TemporaryCluster Terminal UsageView UsePoint UserView VerdictGroup Verify VolumeRequest VolumeView __version__
plan
"""
HANDLE = """
attach()
cancel(*, tasks=None, force=False)
connect(port, *, task=None, rank=0)
cp(path, dest='.', *, task=None, rank=0)
exec(command, *, task=None, rank=0, stdin=False, tty=False)
forward(remote, local=0, *, task=None, rank=0)
get(folder='results', *, tasks=None, attempt=None, force=False)
get_code(folder='code', *, force=False)
logs(*, task=None, attempt=None, follow=False, tail=None, rank=None)
rerun(command=None, /, *, tasks=None, **fields)
retry(*, tasks=None, **fields)
rm(*, force=False)
scale(count)
series(task=0, *, attempt=None, rank=0)
share(*, undo=False)
status(*, tasks=None, limit=None)
stdout(task=0)
update(**fields)
wait(timeout=None, *, tasks=None)
watch(*, tasks=None, limit=None)
why(*, node=None)
"""
CLIENT = """
attach(job)
audit(*, limit=None, since=None, by=None)
bids(*, job=None, node=None, last=200, follow=False)
cancel(job, *, tasks=None, force=False)
cancel_all(*, owner=None, force=False)
cancel_many(jobs, *, tasks=None, force=False)
close()
connect(job, port, *, task=None, rank=0)
cp(job, path, dest='.', *, task=None, rank=0)
doctor()
drain(node, *, evict=False)
exec(job, command, *, task=None, rank=0, stdin=False, tty=False)
forget(node)
forward(job, remote, local=0, *, task=None, rank=0, on_error=None)
get(job, folder='results', *, tasks=None, attempt=None, force=False)
get_code(job, folder='code', *, force=False)
job(job)
jobs(*, limit=None, states=(), name=None, owner=None, since=None)
label(node, labels=None, *, remove=())
logs(job, *, task=None, attempt=None, follow=False, tail=None, rank=None)
nodes()
plan(*, candidates, history=None, nodes=None, jobs=None, max_wait=None, percentile=100, seed=0, \
on_progress=None)
pools()
rerun(job, command=None, /, *, tasks=None, **fields)
resume(node)
retry(job, *, tasks=None, **fields)
rm(*jobs, force=False)
scale(job, count)
secret_list()
secret_rm(name)
secret_set(name, value)
series(job, task=0, *, attempt=None, rank=0)
share(job, *, undo=False)
shell(**fields)
spec(job)
status(job, *, tasks=None, limit=None)
stdout(job, task=0)
storage()
submit(job=None, /, **fields)
submit_many(jobs)
update(job, **fields)
upload(job=None, /, **fields)
usage(*, since=None, until=None, by='all', pool=None)
users()
wait(job, timeout=None, *, tasks=None)
wait_many(jobs, timeout=None, *, tasks=None, on_progress=None)
watch(job, *, tasks=None, limit=None)
why(job, *, node=None)
"""


def methods(cls):
    return [(n, f) for n, f in inspect.getmembers(cls, inspect.isfunction) if not n.startswith("_")]


def test_the_names_are_pinned_and_load_on_first_use():
    assert sorted(dir(bidwire)) == NAMES.split()
    assert all(getattr(bidwire, name) for name in bidwire.__all__)
    assert not hasattr(bidwire, "Part")
    code = "import sys, bidwire; sys.exit('nats' in sys.modules or 'msgspec' in sys.modules)"
    subprocess.run([sys.executable, "-P", "-c", code], check=True)


@pytest.mark.parametrize(
    ("name", "pinned"), [("Job", HANDLE), ("AsyncJob", HANDLE), ("Client", CLIENT), ("AsyncClient", CLIENT)]
)
def test_the_signatures_are_pinned_and_the_same_in_both_clients(name, pinned):
    def bare(function):
        _, *parameters = inspect.signature(function).parameters.values()
        return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])

    found = [f"{method}{bare(function)}" for method, function in methods(getattr(bidwire, name))]
    assert found == pinned.strip().splitlines()


def test_every_type_that_a_call_can_return_is_exported():
    unseen = [typing.get_type_hints(function)["return"] for _, function in methods(bidwire.Client)]
    structs = set()
    while unseen:
        hint = unseen.pop()
        unseen += typing.get_args(hint)
        if isinstance(hint, type) and issubclass(hint, msgspec.Struct) and hint not in structs:
            structs.add(hint)
            unseen += typing.get_type_hints(hint).values()
    assert len(structs) > 20
    assert [s.__name__ for s in structs if getattr(bidwire, s.__name__, None) is not s] == []


def test_a_program_may_have_modules_named_as_our_folders_are(tmp_path):
    for theirs in ("shared", "requester", "compute_node"):
        (tmp_path / f"{theirs}.py").write_text("MINE = True")
    program = """
import compute_node, requester, shared
from bidwire import Client, TemporaryCluster
with TemporaryCluster() as cluster, Client(cluster) as client:
    job = client.submit("echo hi")
    job.wait()
    print(job.stdout().decode().strip(), compute_node.MINE, requester.MINE, shared.MINE)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert done.stdout == "hi True True True\n", done.stderr
