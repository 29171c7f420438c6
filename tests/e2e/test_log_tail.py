"""`logs --tail`, and `--tag-lines`."""

import os
from unittest import mock

import pytest

import bidwire
from bidwire.client.channel import Channel
from bidwire_shared.protocol.views import LogPage
from tests.cluster import PATIENCE_S, until
from tests.e2e.scene import start


@pytest.fixture(scope="module")
def shared(module_cluster):
    return start(module_cluster, 'keep_logs_size = "32MiB"', a="--cpu 64")


@pytest.fixture(scope="module")
def client(shared):
    with mock.patch.dict(os.environ, shared.env), bidwire.Client(patience_s=PATIENCE_S) as made:
        yield made


def printed(job, stream="stdout", **options):
    pieces = list(job.logs(**options))
    assert not any(piece.gone for piece in pieces)
    return b"".join(piece.data for piece in pieces if piece.stream == stream)


def ended(client, script, **fields):
    job = client.submit(script, **fields)
    job.wait(PATIENCE_S)
    return job


@pytest.mark.parametrize(
    "script",
    [
        "true",
        "seq 5; printf 'no end'; echo warning >&2",
        "seq 9000; seq 7 >&2",
        "for n in 1 2 3; do seq 3000; sleep 0.25; done; head -c 2000000 /dev/zero; echo; echo",
        "echo $BIDWIRE_ATTEMPT; seq 2; echo failed >&2; exit 1",
    ],
)
def test_each_stream_ends_as_it_would_through_tail(client, script):
    job = ended(client, script, retries=2)
    for stream in "stdout", "stderr":
        lines = printed(job, stream).splitlines(keepends=True)
        for count in 0, 1, 2, 3, 4, 7, 3001, 6000, 10**6:
            assert printed(job, stream, tail=count) == b"".join(lines[-count:] if count else [])


def test_a_long_log_is_not_read_for_its_end_and_only_a_gap_in_that_is_an_error(shared, client, monkeypatch):
    job, received, ask = ended(client, "seq 6000000; echo done >&2"), [], Channel.ask

    async def counting(*args, **options):
        if isinstance(answer := await ask(*args, **options), LogPage):
            received.extend(len(chunk.data) for chunk in answer.chunks)
        return answer

    monkeypatch.setattr(Channel, "ask", counting)
    assert printed(job, tail=2) == b"5999999\n6000000\n"
    assert sum(received) < 2_000_000
    until(lambda: job.status().logs_removed, "the middle to be removed")
    assert shared.cli("logs", job.id, "--tail=1").stdout == "6000000\n"
    assert any(piece.gone for piece in job.logs(tail=5_999_000))


@pytest.mark.parametrize("count", [0, 2])
def test_following_goes_on_from_the_last_lines(client, tmp_path, count):
    job = client.submit(
        f"seq 20000; until [ -e {tmp_path}/go ]; do sleep 0.05; done; while echo new; do sleep 0.1; done"
    )
    until(lambda: printed(job, tail=1) == b"20000\n")
    pieces = job.logs(tail=count, follow=True)
    before = next(pieces).data if count else b""
    (tmp_path / "go").touch()
    after = next(pieces)
    job.cancel()
    assert before == b"19999\n20000\n"[: count * 6]
    assert after.data.startswith(b"new\n") and not after.gone


def test_every_task_has_its_own_last_lines_and_its_label_in_a_pipe(shared, client):
    job = ended(client, 'echo first; printf "last of $BIDWIRE_TASK_INDEX"', count=260)
    lines = shared.cli("logs", job.id, "--tail", "1", "--tag-lines").stdout.splitlines()
    assert lines == [f"[{index}] last of {index}" for index in range(260)]
    assert printed(job, task=257, tail=1) == b"last of 257"


def test_run_labels_even_one_task_when_asked(shared):
    ran = shared.cli("run", "--tag-lines", "--shell", "echo a; echo b; echo c >&2")
    assert ran.stdout == "[0] a\n[0] b\n" and "[0] c\n" in ran.stderr
