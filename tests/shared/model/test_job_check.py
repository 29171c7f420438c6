import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bidwire_shared.errors import InputError
from bidwire_shared.model.job import Input, JobSpec, Origin, PoolShare, Verify
from bidwire_shared.model.job_check import check_job
from bidwire_shared.model.resources import Resources
from bidwire_shared.wire import encode


def job(**fields):
    return JobSpec(**{"command": ("true",)} | fields)


CONTAINER = {"engine": "container", "image": "busybox"}
MODULE = {"engine": "wasm", "module": "a.wasm", "inputs": (Input("upload:/a.wasm", "a.wasm"),)}


@pytest.mark.parametrize(
    "fields",
    [
        CONTAINER | {"command": (), "inputs": (Input("s3://b/k/", "/in"),), "outputs": ("/out/",)},
        CONTAINER | {"image": "localhost:5000/a/b:1@sha256:" + "0" * 64},
        MODULE | {"command": ()},
        {"inputs": (Input("upload:/a"), Input("https://h/a", "a"), Input("", "a b", b"x"))},
        {"type": "service", "count": 3, "pools": {"a": PoolShare(min=1, max=1), "b": PoolShare()}},
        {"type": "ops", "outputs": ("out",), "publish": "s3://bucket"},
        {"verify": Verify(2, 2), "publish": "file:///results"},
    ],
)
def test_a_sound_job_passes_and_any_flaw_added_to_it_does_not(fields):
    check_job(job(**fields))
    with pytest.raises(InputError, match="control character"):
        check_job(job(**fields, after=("a\n",)))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"command": ()}, "no command"),
        ({"command": (" ",), "shell": True}, "no command"),
        ({"command": ("a", "b"), "shell": True}, "one piece of text"),
        ({"command": ("echo", "a\0")}, "NUL"),
        ({"command": ("echo", "\udcff")}, "UTF-8"),
        ({"command": ("echo", 1)}, "command"),
        ({"command": ("echo", "x" * 140_000)}, "limit of 128KiB"),
        ({"command": ("echo", *["x" * 1000] * 300)}, "limit of 256KiB"),
        ({"env": {"1A": ""}}, "cannot name"),
        ({"env": {"A": "\0"}}, "NUL"),
        ({"name": "a\nb"}, "control character"),
        ({"select": "zone in"}, "selector"),
        ({"min_version": "latest"}, "not a version"),
        ({"resources": Resources(gpu_milli=1500)}, "ask for 1 or 2"),
        ({"resources": Resources(gpu_models=("T4",))}, "no GPU"),
        ({"resources": Resources(gpu_milli=1000, gpu_models=("-",))}, "not a GPU model"),
        ({"resources": Resources(cpu_milli=-1)}, "cpu_milli"),
        ({"workdir": "data"}, "relative"),
        ({"origin": Origin("m", "/a", "\0")}, "PATH"),
        ({"engine": "docker"}, "use process"),
        ({"count": 1_000_001}, "1000000"),
        ({"priority": 10**30}, "cannot be stored"),
        ({"timeout_s": float("inf")}, "timeout_s"),
        ({"timeout_s": 0}, "leave it out"),
        ({"kill_grace_s": float("nan")}, "kill_grace_s"),
        ({"queue_timeout_s": 0}, "leave it out"),
        ({"max_running": 0}, "max_running"),
        ({"type": "daemon", "count": 2}, "cannot have count"),
        ({"type": "ops", "max_running": 1}, "cannot have max_running"),
        ({"type": "ops", "pools": {}}, "cannot have pools"),
        ({"type": "service", "verify": Verify()}, "a service job cannot have it"),
        ({"type": "service", "matrix": {"a": ("1",)}}, "only a batch job"),
        ({"type": "service", "max_running": 1}, "cannot have max_running"),
        ({"verify": Verify(2, 3)}, "as in 2/3"),
        ({"verify": Verify(3, 1)}, "agree"),
        ({"pools": {"a": PoolShare(min=2, max=1)}, "count": 5}, "min of 2, above its max of 1"),
        ({"pools": {"a": PoolShare(min=1), "b": PoolShare(min=1)}}, "add up to 2"),
        ({"pools": {"a": PoolShare(1), "b": PoolShare()}}, "'b' has no weight"),
        ({"pools": {"a": PoolShare(0)}}, "nowhere to go"),
        ({"pools": {" ": PoolShare()}}, "cannot name a pool"),
        ({"after": ("",)}, "cannot name"),
        ({"engine": "container"}, "needs an image"),
        ({"image": "busybox"}, "for the container engine"),
        ({"entrypoint": ("sh",)}, "for the container engine"),
        (CONTAINER | {"image": "--privileged"}, "cannot name an image"),
        (CONTAINER | {"image": "oci:/srv/image"}, "cannot name an image"),
        (CONTAINER | {"module": "a.wasm"}, "keep one"),
        (CONTAINER | {"entrypoint": ("a",), "shell": True}, "as a list"),
        (CONTAINER | {"outputs": ("/",)}, "root folder"),
        ({"engine": "wasm"}, "needs a module"),
        (MODULE | {"inputs": ()}, "no input brings it"),
        (MODULE | {"shell": True}, "no shell"),
        (MODULE | {"resources": Resources(gpu_milli=1000)}, "cannot use a GPU"),
        ({"inputs": (Input("ftp://host/a", "a"),)}, "starts with https://"),
        ({"inputs": (Input("https:///a", "a"),)}, "write it as https://host/path"),
        ({"inputs": (Input("file://data", "a"),)}, "file:///full/path"),
        ({"inputs": (Input("file:///data/../etc", "a"),)}, r"has a \.\. in it"),
        ({"inputs": (Input("s3://b/k", "../a"),)}, r"has a \.\. in it"),
        ({"inputs": (Input("s3://b/k", "/a"),)}, "is absolute"),
        ({"inputs": (Input("s3://b/k", "a"), Input("s3://b/l", "./a/"))}, "two inputs have the target"),
        ({"inputs": (Input("s3://b/k", "a"), Input("s3://b/l", "a/b"))}, "lies inside"),
        ({"inputs": (Input(data=b"x"),)}, "needs a target"),
        ({"inputs": (Input("file:///a", "a", sha256="0" * 64),)}, "no download"),
        ({"outputs": ("",)}, "is empty"),
        ({"outputs": ("a/../../b",)}, r"has a \.\. in it"),
        ({"publish": "clustre"}, "write cluster, file:///dir or s3://"),
        ({"publish": "https://host/"}, "cannot publish"),
    ],
)
def test_a_job_that_could_not_run_or_be_stored_is_refused_with_its_cause(fields, cause):
    with pytest.raises(InputError, match=cause):
        check_job(job(**fields))


@pytest.mark.parametrize("env", [{"KEY": "hunter2\0"}, {"KEY": "hunter2\udcff"}, {"KEY=hunter2": ""}])
def test_errors_never_show_the_value_of_a_variable(env):
    with pytest.raises(InputError) as refusal:
        check_job(job(env=env))
    assert "hunter2" not in str(refusal.value)


def test_errors_never_show_the_password_or_the_signature_of_an_address():
    with pytest.raises(InputError, match="host") as refusal:
        check_job(job(inputs=(Input("ftp://me:hunter2@host/a?key=hunter2", "a"),)))
    assert "hunter2" not in str(refusal.value)


TEXT = st.text(st.characters(), max_size=8)
FIELDS = {
    "command": st.lists(TEXT, max_size=2).map(tuple),
    "env": st.dictionaries(st.just("A") | TEXT, TEXT, max_size=2),
    "count": st.integers(),
    "matrix": st.dictionaries(st.just("a") | TEXT, st.tuples(TEXT), max_size=2),
    "inputs": st.tuples(st.builds(Input, st.just("s3://b/") | TEXT, TEXT)),
    "outputs": st.tuples(TEXT),
    "timeout_s": st.floats(),
    "resources": st.builds(Resources, cpu_milli=st.integers(), gpu_milli=st.integers()),
} | dict.fromkeys(("name", "select", "min_version", "workdir", "on_lost", "publish"), TEXT)


@pytest.mark.parametrize("field", FIELDS)
@given(data=st.data())
def test_whatever_passes_comes_back_from_storage_unchanged(field, data):
    spec = job(**{field: data.draw(FIELDS[field])})
    try:
        check_job(spec)
    except InputError:
        return
    assert msgspec.msgpack.decode(encode(spec), type=JobSpec) == spec
