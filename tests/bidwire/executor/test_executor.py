"""`bidwire.Executor` on a real cluster. The first tests also run on the standard library's pool."""

import asyncio
import concurrent.futures as futures
import dataclasses
import gc
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
import traceback
from functools import partial
from unittest import mock

import psutil
import pytest

import bidwire
from bidwire import BrokenExecutorError, ClusterError, InputError
from tests.bidwire.executor.calls import fail, held, touch
from tests.bidwire.executor.gates import entered
from tests.cluster import PATIENCE_S, until

KINDS = ["standard", "bidwire"]


def pool_of(kind, site, workers, **options):
    if kind == "standard":
        return futures.ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), **options)
    return bidwire.Executor(site.client, max_workers=workers, **options)


@pytest.fixture(scope="module", params=KINDS)
def pool(request, site):
    with pool_of(request.param, site, 2) as made:
        yield made


@pytest.fixture(scope="module")
def ours(site):
    with bidwire.Executor(site.client, max_workers=1) as made:
        yield made


def result(future):
    return future.result(PATIENCE_S)


def states(site, request):
    return sorted(job.state for job in site.client.jobs(name=request.node.name[:60]))


def test_as_completed_gives_each_future_as_it_ends_and_times_out(pool, gate):
    slow, quick = pool.submit(held, gate, "slow"), pool.submit(pow, 2, 5)
    completed = futures.as_completed([slow, quick], PATIENCE_S)
    assert next(completed) is quick
    with pytest.raises(TimeoutError):
        next(futures.as_completed([slow], 0.01))
    gate.touch()
    assert [future.result() for future in completed] == ["slow"]


def test_wait_returns_when_it_was_told_to(pool, gate):
    slow, good, bad = pool.submit(held, gate), pool.submit(int), pool.submit(int, "x")
    assert futures.wait([slow, good], PATIENCE_S, futures.FIRST_COMPLETED) == ({good}, {slow})
    assert futures.wait([slow, good, bad], PATIENCE_S, futures.FIRST_EXCEPTION) == ({good, bad}, {slow})
    assert futures.wait([slow, good], 0.01) == ({good}, {slow})
    gate.touch()
    assert futures.wait([slow, good, bad], PATIENCE_S) == ({slow, good, bad}, set())


def test_map_keeps_the_order_and_raises_where_a_call_did(pool):
    assert list(pool.map(pow, range(500), [2] * 400, chunksize=7)) == [n * n for n in range(400)]
    results = pool.map(int, ["1", "x", "3"])
    assert next(results) == 1
    with pytest.raises(ValueError, match="'x'"):
        next(results)


def test_map_times_out_and_then_cancels_what_has_not_started(pool, gate):
    gates = [gate] * 9 + [last := gate.with_name("last")]
    with pytest.raises(TimeoutError):
        list(pool.map(held, gates, timeout=0.1))
    gate.touch()
    result(pool.submit(int))
    assert not list(gate.parent.glob(f"{last.name}.*"))


def test_cancel_stops_a_waiting_call_and_no_other(pool, gate):
    running, *_ = [pool.submit(held, gate, 1) for _ in range(8)]
    waiting, told = pool.submit(touch, gate.with_name("ran")), []
    waiting.add_done_callback(told.append)
    entered(gate, 2)
    until(lambda: running.running() and not waiting.running())
    assert (running.cancel(), waiting.running(), waiting.cancel(), told) == (False, False, True, [waiting])
    gate.touch()
    assert not futures.wait([waiting, running, pool.submit(int)], PATIENCE_S).not_done
    with pytest.raises(futures.CancelledError):
        waiting.result()
    assert (running.result(), running.cancel(), gate.with_name("ran").exists()) == (1, False, False)


def test_asyncio_awaits_and_cancels_calls(pool, gate):
    async def main():
        run = partial(asyncio.get_running_loop().run_in_executor, pool)
        assert await asyncio.gather(*(run(pow, n, 2) for n in range(50))) == [n * n for n in range(50)]
        with pytest.raises(ValueError, match="'x'"):
            await run(int, "x")
        busy = [run(held, gate) for _ in range(8)]
        await asyncio.to_thread(entered, gate, 2)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(run(touch, gate.with_name("ran")), 0.1)
        gate.touch()
        await asyncio.gather(*busy, run(int))

    asyncio.run(main())
    assert not gate.with_name("ran").exists()


@pytest.mark.parametrize("error", [KeyError("k"), SystemExit(3), OSError(2, "gone", "file")], ids=repr)
def test_an_exception_comes_back_with_its_traceback(pool, error):
    raised = pool.submit(fail, error).exception(PATIENCE_S)
    assert (type(raised), str(raised)) == (type(error), str(error))
    assert "in fail\n    raise error" in str(raised.__cause__)


def test_what_cannot_be_pickled_fails_only_its_own_call(pool):
    for future in pool.submit(id, threading.Lock()), pool.submit(threading.Lock):
        with pytest.raises(TypeError, match="cannot pickle"):
            result(future)
    assert result(pool.submit(dict, fn=1, self=2)) == {"fn": 1, "self": 2}


def test_a_callback_may_submit(pool, gate):
    first, then = pool.submit(held, gate, 3), []
    first.add_done_callback(lambda done: then.append(pool.submit(pow, done.result(), 2)))
    gate.touch()
    assert result(until(lambda: then)[0]) == 9


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cancel_futures", [False, True])
def test_shutdown_finishes_what_runs_and_cancels_the_rest_if_asked(kind, cancel_futures, site, gate):
    pool = pool_of(kind, site, 1)
    running, *_, waiting = [pool.submit(held, gate, n) for n in range(8)]
    [pid] = entered(gate)
    pool.shutdown(wait=False, cancel_futures=cancel_futures)
    with pytest.raises(RuntimeError, match="cannot schedule new futures after shutdown"):
        pool.submit(int)
    until(lambda: waiting.cancelled() == cancel_futures)
    gate.touch()
    assert result(running) == 0
    assert cancel_futures or result(waiting) == 7
    until(lambda: not psutil.pid_exists(pid), "the worker to exit")


@pytest.mark.parametrize("kind", KINDS)
def test_an_initializer_that_fails_breaks_the_executor(kind, site):
    with pool_of(kind, site, 2, initializer=fail, initargs=(KeyError("no model"),)) as pool:
        error = pool.submit(int).exception(PATIENCE_S)
        assert isinstance(error, futures.BrokenExecutor)
        with pytest.raises(futures.BrokenExecutor):
            pool.submit(int)
    if kind == "bidwire":
        assert "the initializer failed" in str(error)
        assert "KeyError: 'no model'" in str(error)
        assert "in fail" in str(error.__cause__)


def test_a_call_has_its_function_and_arguments_as_they_were_at_submit(ours):
    given, calls = [], []
    for number in range(50):
        given.append(number)
        calls.append(ours.submit(lambda items: (number, len(items)), given))  # noqa: B023
    assert list(map(result, calls)) == [(number, number + 1) for number in range(50)]


def test_each_call_has_its_own_closure_and_finds_what_the_last_one_kept_in_a_global(ours):
    source = "def make(seen): return lambda x: (seen.append(x) or seen, kept.append(x) or len(kept))"
    with mock.patch.dict(main := vars(sys.modules["__main__"]), kept=[]):
        exec(source, main)
        assert list(ours.map(main["make"]([]), range(3))) == [([0], 1), ([1], 2), ([2], 3)]


def test_an_instance_comes_back_as_one_of_its_class_which_stays_as_it_is(ours):
    @dataclasses.dataclass
    class Tally:
        count: int = 0

        def add(self):
            self.count += 1
            return self

    method, tally = Tally.add, Tally()
    assert [result(future) for future in [ours.submit(tally.add) for _ in range(3)]] == [Tally(1)] * 3
    assert Tally.add is method


def test_an_awkward_exception_still_says_what_happened(ours):
    class Picky(Exception):
        def __init__(self, step, *, why="loss"):
            super().__init__(f"{why} at {step}")
            self.step = step

    def picky():
        raise Picky(3)

    def locked():
        raise KeyError("stuck", threading.Lock())

    error = ours.submit(picky).exception(PATIENCE_S)
    assert (type(error), str(error), error.step) == (Picky, "loss at 3", 3)
    with pytest.raises(ClusterError, match=r"cannot be brought here: KeyError: \('stuck'"):
        result(ours.submit(locked))
    missing = ours.submit(__import__, "no_such_module").exception(PATIENCE_S)
    assert "requirements=" in "".join(traceback.format_exception(missing))


def test_long_calls_after_short_ones_hold_up_nothing_and_can_be_cancelled(executor, gate):
    pool = executor(max_workers=2)
    opened = gate.with_name("opened")
    opened.touch()
    short = [pool.submit(held, opened, number) for number in range(2000)]
    long = [pool.submit(held, gate) for _ in range(20)]
    assert list(map(result, short)) == list(range(2000))
    entered(gate, 2)
    until(lambda: sum(future.running() for future in long) == 2)
    assert sum(future.cancel() for future in long) == 18


def test_large_data_passes_both_ways(ours):
    data = random.Random(0).randbytes(5_000_000)
    assert result(ours.submit(lambda given: given[::-1], data)) == data[::-1]


def test_data_above_the_limit_fails_only_its_own_call(ours, monkeypatch):
    def lower_the_limit(limit):
        sys.modules["bidwire_worker"].MAX_PICKLE_BYTES = limit

    monkeypatch.setattr("bidwire.executor.session.MAX_PICKLE_BYTES", 10_000)
    with pytest.raises(ValueError, match=r"its arguments take 10,\d+ bytes .* limit of 1GiB"):
        ours.submit(len, bytes(10_000)).result(0)
    _, large, _ = (
        ours.submit(lower_the_limit, 10_000),
        ours.submit(bytes, 10_000),
        ours.submit(lower_the_limit, 2**30),
    )
    with pytest.raises(ValueError, match=r"the result takes 10,\d+ bytes"):
        result(large)


def test_what_a_call_prints_or_reads_does_not_touch_its_stream(executor, capsys, site, request):
    def noisy():
        print("é from Python")
        subprocess.run("echo from a child >&2; cat", shell=True, check=True)
        return sys.stdin.read()

    with executor() as pool:
        assert result(pool.submit(noisy)) == ""
    assert capsys.readouterr() == ("é from Python\n", "from a child\n")
    [job] = site.client.jobs(name=request.node.name[:60])
    assert (job.state, site.client.stdout(job).decode()) == ("succeeded", "é from Python\n")


def test_workers_come_with_the_backlog_and_go_when_idle(executor, site, gate, request):
    pool = executor(max_workers=3, idle_timeout="0.3s")
    assert states(site, request) == []
    calls = [pool.submit(held, gate) for _ in range(9)]
    entered(gate, 3)
    assert states(site, request) == ["running"] * 3
    gate.touch()
    futures.wait(calls)
    until(lambda: states(site, request) == ["succeeded"] * 3)
    assert result(pool.submit(int)) == 0


def test_a_worker_without_room_is_a_queued_job_which_goes_with_the_backlog(executor, site, gate, request):
    pool = executor(max_workers=3, gpu=0.5)
    calls = [pool.submit(held, gate) for _ in range(3)]
    entered(gate, 2)
    [queued] = site.client.jobs(name=request.node.name[:60], states=["queued"])
    assert "GPU" in str(site.client.why(queued))
    gate.touch()
    futures.wait(calls)
    until(lambda: states(site, request) == ["cancelled", "running", "running"])


def test_a_busy_worker_makes_way_for_an_owner_who_holds_less(executor, site, monkeypatch):
    monkeypatch.setattr("bidwire.executor.making_way.LOOK_S", 0.05)
    monkeypatch.setattr("bidwire.executor.pool.LEAST_USE", 0)
    pool = executor(gpu=1)
    calls = [pool.submit(time.sleep, 0.01) for _ in range(10_000)]
    result(calls[0])
    with bidwire.Client(site.cluster.login("client", "bo"), patience_s=PATIENCE_S) as bo:
        assert bo.submit(["true"], gpu=1).wait(PATIENCE_S).state == "succeeded"
    result(next(call for call in calls if not call.done() and not call.running()))
    assert not any(call.exception() for call in calls if call.done())


def test_cancelled_calls_wait_for_no_worker(executor, site, request, caplog):
    with executor(gpu=4) as pool:
        call = pool.submit(int)
        until(lambda: "the calls wait for a worker" in caplog.text)
        assert call.cancel()
    assert states(site, request) == ["cancelled"]


def test_a_call_whose_worker_is_killed_or_evicted_runs_again(executor, site, gate, caplog):
    call = executor().submit(held, gate, "done")
    os.kill(*entered(gate), signal.SIGKILL)
    entered(gate, 2)
    assert not call.cancel()
    site.client.drain("a", evict=True)
    until(lambda: caplog.text.count("1 call will run again") >= 2)
    site.client.resume("a")
    gate.touch()
    assert result(call) == "done"


def test_a_call_that_kills_its_worker_fails_after_its_retries_and_takes_no_other_along(executor, tmp_path):
    def call(number):
        if number == 150:
            with (tmp_path / "tries").open("a") as tries:
                tries.write("x")
            os._exit(7)
        return number

    pool = executor(retries=1)
    calls = [pool.submit(call, number) for number in range(200)]
    with pytest.raises(ClusterError, match=r"lost its worker 2 times.*exit code 7") as raised:
        result(calls.pop(150))
    assert (raised.value.code, (tmp_path / "tries").read_text()) == ("worker_lost", "xx")
    assert list(map(result, calls)) == [number for number in range(200) if number != 150]


def test_terminating_ends_a_call_that_is_deaf_to_signals(executor, gate):
    pool = executor(initializer=signal.signal, initargs=(signal.SIGTERM, signal.SIG_IGN), kill_grace="1h")
    running, waiting = pool.submit(held, gate), pool.submit(int)
    [pid] = entered(gate)
    pool.terminate_workers()
    assert (type(running.exception(0)), waiting.cancelled()) == (BrokenExecutorError, True)
    until(lambda: not psutil.pid_exists(pid), "the worker to end")


def test_an_executor_that_is_dropped_finishes_its_calls_and_lets_its_workers_go(site, request):
    call = bidwire.Executor(site.client, name=request.node.name[:60], idle_timeout="none").submit(pow, 2, 3)
    gc.collect()
    assert result(call) == 8
    until(lambda: states(site, request) == ["succeeded"])


def test_another_python_is_a_clear_error(executor, monkeypatch):
    monkeypatch.setattr("bidwire.executor.worker_job.PYTHON", "3.99")
    with pytest.raises(
        BrokenExecutorError, match=r"has Python 3.1\d.\d+, and its client has Python 3.99: give"
    ):
        result(executor().submit(int))


def test_a_colleagues_worker_is_confined_and_has_the_upload(executor, site, tmp_path, monkeypatch):
    def look():
        import mine

        try:
            import bidwire.cli  # noqa: F401
        except ImportError:
            return mine.VALUE, os.path.exists(home)

    home = str(site.cluster.home / "up")
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "mine.py").write_text("VALUE = 42")
    (tmp_path / "socket.py").write_text("raise SystemExit('the worker has imported this')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "source")])
    with bidwire.Client(site.cluster.login("client", "ada"), patience_s=PATIENCE_S) as ada:
        pool = executor(ada, upload=".")
    assert result(pool.submit(look)) == (42, False)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"max_workers": 0}, "max_workers must be"),
        ({"count": 2}, "use max_workers"),
        ({"mp_context": None}, "leave that out"),
        ({"gpus": 1}, "gpu"),
        ({"initializer": 3}, "must be a function"),
        ({"client": 4}, "as in max_workers=4"),
        ({"upload": "/no/such/folder"}, "cannot upload"),
    ],
)
def test_bad_arguments_are_refused_at_once(executor, options, said):
    with pytest.raises(InputError, match=said):
        executor(**options)


SCRIPT = """
import functools, bidwire
model, cache, scale = None, {}, 1

class Model:
    loads = 0

def load(name):
    global model, only_there
    model, only_there, cache["key"] = name, "there", "kept"
    Model.loads += 1

@functools.cache
def depth(n):
    return n and 1 + depth(n - 1)

def predict(x):
    return model, only_there, cache, Model.loads, depth(x) * scale

def broken():
    return 1 / 0

pool = bidwire.Executor(max_workers=1, initializer=load, initargs=["net"])
first = pool.submit(predict, 2)
scale = 10
print(first.result(), pool.submit(lambda: predict(2)).result())
print(pool.submit(broken).exception().__cause__)
pool.submit(print, "at exit")
"""


def test_a_script_needs_no_cluster_and_shares_its_globals_with_the_initializer(cluster):
    (cluster.work / "script.py").write_text(SCRIPT)
    ran = subprocess.run(
        [sys.executable, "script.py"],
        cwd=cluster.work,
        env=cluster.env,
        capture_output=True,
        text=True,
        check=False,
    )
    assert (ran.returncode, len(ran.stderr.splitlines())) == (0, 1), ran.stderr
    assert "starting a temporary cluster" in ran.stderr
    lines = ran.stdout.splitlines()
    assert lines[0] == "('net', 'there', {'key': 'kept'}, 1, 2) ('net', 'there', {'key': 'kept'}, 1, 20)"
    assert lines[-1] == "at exit"
    assert "in broken\n    return 1 / 0" in ran.stdout
    until(lambda: not cluster.processes(), "every process to end")


def busy_client(site, gate, name):
    """A program with one call that runs and holds the GIL, and one that waits."""
    program = f"""
import bidwire, os
with bidwire.Executor(max_workers=1, name={name!r}) as pool:
    for _ in range(2):
        pool.submit(lambda: (open("{gate}.entered-%d" % os.getpid(), "w").close(), sum(range(10**15))))
"""
    return subprocess.Popen([sys.executable, "-c", program], env=site.cluster.env, stderr=subprocess.DEVNULL)


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_workers_end_with_their_client(site, gate, number):
    with busy_client(site, gate, name := f"signal-{number}") as client:
        [pid] = entered(gate)
        client.send_signal(number)
        assert client.wait(PATIENCE_S) == -number
    assert site.client.wait(name, 2 * PATIENCE_S).state in ("cancelled", "failed")
    assert not psutil.pid_exists(pid)
