"""WASI modules on the real wasmtime."""

import os
import sys

import pytest

from bidwire import InputError
from bidwire_shared.model.resources import Resources
from tests.cluster import until
from tests.e2e.errands import errands, inline  # noqa: F401

wasmtime = pytest.importorskip("wasmtime", reason="needs wasmtime: pip install 'bidwire[wasm]'")

# $open leaves its descriptor at 16 and returns the errno. $write sends `size` bytes from `at`.
_MODULE = """(module
  (import "wasi_snapshot_preview1" "fd_write" (func $fd_write (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "fd_read" (func $fd_read (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "path_open"
    (func $path_open (param i32 i32 i32 i32 i32 i64 i64 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "poll_oneoff" (func $poll (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "args_get" (func $args (param i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "environ_get" (func $environ (param i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
  (memory (export "memory") {pages})
  (data (i32.const 1024) "{text}")
  (func $write (param $fd i32) (param $at i32) (param $size i32)
    (i32.store (i32.const 0) (local.get $at))
    (i32.store (i32.const 4) (local.get $size))
    (drop (call $fd_write (local.get $fd) (i32.const 0) (i32.const 1) (i32.const 8))))
  (func $open (param $at i32) (param $size i32) (param $create i32) (param $rights i64) (result i32)
    (call $path_open (i32.const 3) (i32.const 1) (local.get $at) (local.get $size) (local.get $create)
      (local.get $rights) (i64.const 0) (i32.const 0) (i32.const 16)))
  (func (export "_start") {body}))"""
_COPY_A_TO_B = """
    (drop (call $open (i32.const 1024) (i32.const 1) (i32.const 0) (i64.const 2)))
    (i32.store (i32.const 0) (i32.const 2048)) (i32.store (i32.const 4) (i32.const 100))
    (drop (call $fd_read (i32.load (i32.const 16)) (i32.const 0) (i32.const 1) (i32.const 12)))
    (drop (call $open (i32.const 1025) (i32.const 1) (i32.const 1) (i64.const 64)))
    (call $write (i32.load (i32.const 16)) (i32.const 2048) (i32.load (i32.const 12)))"""
_PRINT_ARGS_AND_ENV = """
    (drop (call $args (i32.const 512) (i32.const 4096)))
    (drop (call $environ (i32.const 512) (i32.const 4608)))
    (call $write (i32.const 1) (i32.const 4096) (i32.const 2048))"""
_SLEEP_AN_HOUR = """
    (call $write (i32.const 1) (i32.const 1024) (i32.const 6))
    (i32.store (i32.const 80) (i32.const 1)) (i64.store (i32.const 88) (i64.const 3600000000000))
    (drop (call $poll (i32.const 64) (i32.const 128) (i32.const 1) (i32.const 8)))"""


def module(body, text="", pages=1):
    return bytes(wasmtime.wat2wasm(_MODULE.format(body=body, text=text, pages=pages)))


@pytest.fixture(scope="module")
def site(errands):  # noqa: F811
    errands.add_node("a", *([] if os.geteuid() else ["--run-as=nobody"]), engines=["wasm"])
    errands.defaults = {"engine": "wasm", "module": "m.wasm"}
    return errands


def submit(site, code, *inputs, **fields):
    return site.submit(inputs=(inline("m.wasm", code), *inputs), **fields)


def test_a_module_gets_its_arguments_variables_and_files(site):
    code = module(_COPY_A_TO_B + _PRINT_ARGS_AND_ENV + "(call $exit (i32.const 3))", "ab")
    job = submit(site, code, inline("a"), command=("x y",), env={"PYTHONHOME": "/none"}, outputs=("b",))
    assert (site.end(job).exit_code, site.results(job)) == (3, {"0/b": "data\n"})
    name, argument, *env = filter(None, job.stdout().decode().split("\0"))
    assert (name, argument) == ("m.wasm", "x y")
    assert {word for word in env if not word.startswith("BIDWIRE_")} == {
        "PYTHONHOME=/none",
        "CUDA_VISIBLE_DEVICES=",
    }


def test_a_module_sees_only_its_own_folder(site):
    def opening(path):
        body = (
            f"(call $exit (call $open (i32.const 1024) (i32.const {len(path)}) (i32.const 0) (i64.const 2)))"
        )
        return submit(site, module(body, path))

    jobs = [opening(path) for path in ("m.wasm", "../task/m.wasm", sys.executable)]
    no_permission = 63
    assert [site.end(job).exit_code for job in jobs] == [0, no_permission, no_permission]


def test_a_failure_has_its_cause(site):
    small = Resources(memory_bytes=2**20)
    grow = "(if (i32.lt_s (memory.grow (i32.const 100)) (i32.const 0)) (then unreachable))"
    expected = [
        (submit(site, module(grow)), 0, None),
        (
            submit(site, module(grow), resources=small),
            134,
            "If it ran out of memory, the task's limit is 1MiB",
        ),
        (submit(site, module("", pages=100), resources=small), 137, "out of memory"),
        (submit(site, b"\0asm and no more"), 126, "cannot load the module"),
        (
            site.submit(inputs=(inline("m.wasm/other"),), module="m.wasm/other/x"),
            127,
            "not in the task's folder",
        ),
    ]
    for job, code, words in expected:
        end = site.end(job)
        assert end.exit_code == code
        assert words in end.error if words else end.error is None


def test_a_sleeping_module_can_be_cancelled(site):
    job = submit(site, module(_SLEEP_AN_HOUR, "asleep"), kill_grace_s=3600)
    site.printed(job, "asleep")
    job.cancel()
    assert site.end(job).exit_code == 143
    site.wait_until_tidy("a")


def test_a_node_finds_its_engines_and_is_excluded_for_one_that_it_lacks(site, monkeypatch):
    monkeypatch.delitem(site.cluster.env, "BIDWIRE_NODE_ENGINE", raising=False)
    agent = site.add_node("found", "--container-runtime=/no/podman", engines=[])
    assert site.end(submit(site, module(""), select="name=found")).state == "succeeded"
    until(lambda: "/no/podman" in agent.log, "the reason for the missing engine")
    job = site.submit(engine="container", module="", image="busybox")
    assert [node["ranks"]["engines"] for node in site.cluster.json("why", job.id)["nodes"]] == [-1, -1]


def test_run_takes_a_module_on_a_temporary_cluster(cluster):
    (cluster.work / "hello.wasm").write_bytes(
        module("(call $write (i32.const 1) (i32.const 1024) (i32.const 2))", "hi")
    )
    assert cluster.cli("run", "--module", "hello.wasm").stdout == "hi"


def test_a_module_reads_its_input_and_takes_no_other_stream(site):
    echo = """
    (i32.store (i32.const 0) (i32.const 2048)) (i32.store (i32.const 4) (i32.const 100))
    (drop (call $fd_read (i32.const 0) (i32.const 0) (i32.const 1) (i32.const 12)))
    (call $write (i32.const 1) (i32.const 2048) (i32.load (i32.const 12)))"""
    job = site.submit(inputs=(inline("m.wasm", module(echo)),), stdin=True)
    with pytest.raises(InputError, match="is a module"):
        job.connect(80)
    job.attach().communicate(b"given")
    assert (site.end(job).exit_code, job.stdout()) == (0, b"given")
