"""What a job's reason says of moves, reservations and a preemption that is over."""

from bidwire_shared.model.resources import Resources
from tests.faults.calm import FOREVER
from tests.faults.driving import cluster, restart_requester, status, submit, why
from tests.faults.scenario import job, node
from tests.requester.test_sharing import submit as submit_as

ONE_GPU, TWO_GPUS = Resources(gpu_milli=1000), Resources(gpu_milli=2000)


def test_both_jobs_tell_of_a_move_also_under_a_new_leader():
    world = cluster(node("a", gpus=2), node("b", gpus=2), min_runtime_s=0, reserve_after_s=1)
    small = submit(world, job(FOREVER, resources=ONE_GPU, count=2, placement="spread", preemptible=True))
    large = submit(world, job(FOREVER, resources=TWO_GPUS))
    attempts = [task.attempts[0] for task in small.tasks.values()]
    assert world.run(10, lambda: any(attempt.stop for attempt in attempts))
    [moved] = [attempt for attempt in attempts if attempt.stop]
    assert f"task {moved.index} is being moved to make room for" in status(world, small).reason
    world.cut_off.update(world.machines)
    for _ in range(2):
        assert (
            f"1 task of {small.owner}'s job {small.id} is being moved for it" in status(world, large).reason
        )
        assert status(world, small).tasks[moved.index].attempts[0].preemption.lost_s is None
        restart_requester(world)


def test_a_task_that_waits_again_says_whom_it_yielded_to_and_at_what_cost():
    world = cluster(node("a", gpus=1), min_runtime_s=20)
    low = submit(world, job(FOREVER, resources=ONE_GPU, preemptible=True))
    high = submit(world, job(FOREVER, resources=ONE_GPU, priority=1, name="high"))
    assert world.run(60, lambda: high.state == "running")
    lost_s = status(world, low).tasks[0].attempts[0].preemption.lost_s
    assert 20 <= lost_s < 35
    assert status(world, low).reason.endswith(
        f". It was preempted for {high.owner}'s job {high.id} (high), which cost {round(lost_s)}s of work"
    )


def test_a_wait_promises_no_preemption_that_would_turn_the_shares_round():
    world = cluster(node("a", gpus=1), node("b", gpus=1), min_runtime_s=0)
    submit_as(world, "ada", job(FOREVER, resources=ONE_GPU, nodes=2, preemptible=True))
    his = submit_as(world, "bob", job(FOREVER, resources=ONE_GPU))
    assert not world.run(10, lambda: his.tasks)
    assert "but no task yields, since ada would then hold less than bob" in why(world, his).summary


def test_a_reserved_node_names_preemptible_tasks_as_a_way_in():
    world = cluster(node("a", gpus=2), reserve_after_s=1)
    submit(world, job(FOREVER, resources=ONE_GPU))
    submit(world, job(1, resources=TWO_GPUS), wait=4)
    assert "only a task that is --preemptible" in why(world, submit(world, job(1, resources=ONE_GPU))).summary
    assert submit(world, job(FOREVER, resources=ONE_GPU, preemptible=True)).state == "running"
