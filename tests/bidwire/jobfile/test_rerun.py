import pytest
from msgspec.structs import replace

from bidwire import GitState, InputError
from bidwire.jobfile import job_document, make_job
from bidwire.jobfile.job import read_keywords
from bidwire.jobfile.rerun import changed_job, with_only

COMMIT = GitState("c" * 40)
SWEEP = {"command": ["run", "{{lr}}", "{{seed}}"], "matrix": {"lr": [1, 2], "seed": [7, 8, 9]}}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "config").write_text("1")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def stored(**fields):
    spec = make_job(**fields)
    sent = (replace(item, sha256="a" * 64) if item.storage == "upload" else item for item in spec.inputs)
    return replace(spec, inputs=tuple(sent), git=COMMIT)


def changed(spec, **fields):
    return changed_job(spec, read_keywords(fields), lambda _: None)


@pytest.mark.parametrize(
    "fields",
    [
        SWEEP,
        {"command": "echo {{index}}", "count": 3, "retries": 2, "gpu": 0.5, "timeout": "3d"},
        {"command": ["a"], "env": {"P": "/x:$PATH", "D": r"\$HOME $$", "H": "~/a"}, "secrets": ["KEY"]},
        {"command": ["a"], "inputs": ["in=data:;base64,/w==", "https://u:p@host/a?b=c"], "outputs": ["out"]},
        {"command": ["a"], "inputs": ["job:prep/{{index}}/part", "all=job:prep"], "count": 2},
        {"image": "i", "entrypoint": ["sh"], "workdir": "/app", "mounts": ["/a:/b:ro"], "type": "service"},
        {"command": ["a"], "checkpoint": "saves", "kill_grace": "10s"},
        {"command": ["a"], "type": "daemon", "select": "zone=eu"},
    ],
)
def test_with_no_change_it_is_the_same_job_from_anywhere(fields, monkeypatch):
    old = stored(upload=".", **fields), replace(stored(**fields), git=None)
    monkeypatch.chdir("/")
    monkeypatch.setenv("PATH", "/elsewhere")
    assert tuple(map(changed, old)) == old


def test_maps_change_by_name():
    old = stored(**SWEEP, env={"A": "1", "B": "2"}, cpu=2, memory="1GiB")
    new = changed(old, matrix={"lr": [3]}, env={"B": "3"}, memory="2GiB", command="go {{lr}} {{seed}}")
    assert (new.matrix, new.count) == ({"lr": ("3",), "seed": ("7", "8", "9")}, 3)
    assert (new.env, new.command, new.shell) == ({"A": "1", "B": "3"}, ("go {{lr}} {{seed}}",), True)
    assert (new.resources.cpu_milli, new.resources.memory_bytes) == (2000, 2**31)


def test_a_count_changes_and_gives_way_to_a_sweep():
    old = stored(command=["echo", "{{index}}"], count=3)
    assert changed(old, count=5).matrix == {"task": tuple("01234")}
    assert changed(old, count=1).count == 1
    assert changed(old, matrix={"x": [1, 2]}, command=["echo", "{{x}}"]).matrix == {"x": ("1", "2")}


def test_an_upload_joins_the_stored_ones_or_replaces_that_of_its_target():
    old = stored(command=["a"], upload=".")
    added, replaced = changed(old, upload="config"), changed(old, upload=".")
    assert [(item.target, bool(item.sha256)) for item in added.inputs] == [(".", True), ("config", False)]
    assert added.git == replace(COMMIT, dirty=True)
    assert ([item.sha256 for item in replaced.inputs], replaced.git) == ([""], None)


def test_requirements_stay_as_they_were_stored_unless_they_are_named(project):
    (project / "requirements.txt").write_text("numpy")
    old = stored(command=["a"], requirements="requirements.txt")
    old = replace(old, requirements=replace(old.requirements, sha256="b" * 64))
    assert changed(old, requirements="requirements.txt").requirements.sha256 == ""
    (project / "requirements.txt").unlink()
    assert changed(old).requirements == old.requirements
    assert changed(old, requirements="none").requirements is None


def test_a_module_that_is_named_again_is_sent_again(project):
    (project / "app.wasm").touch()
    old = stored(module="app.wasm")
    assert changed(old) == old
    assert [item.sha256 for item in changed(old, module="app.wasm").inputs] == [""]


def test_a_job_that_gains_an_upload_leaves_its_folder_and_one_that_loses_its_checkpoint_is_valid():
    assert changed(stored(command=["a"]), upload=".").origin.folder == ""
    assert (
        changed(stored(command=["a"], checkpoint="c", checkpoint_every="1m"), checkpoint="none").checkpoint
        == ""
    )


@pytest.mark.parametrize("tasks", [[4], [0, 3], [1, 2, 4, 5]])
def test_chosen_tasks_keep_their_values(tasks):
    old = stored(**SWEEP)
    new = with_only(old, tasks)
    assert list(map(new.values_of, range(new.count))) == list(map(old.values_of, tasks))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (SWEEP, "every combination"),
        ({"command": ["a"], "count": 9}, "differ by their index"),
        (SWEEP | {"outputs": ["{{index}}"]}, "differ by their index"),
    ],
)
def test_tasks_that_would_not_be_the_same_are_refused(fields, message):
    with pytest.raises(InputError, match=message):
        with_only(stored(**fields), [0, 4])


def test_a_job_file_that_names_a_stored_upload_is_kept_from_nodes_that_cannot_read_parts():
    assert make_job(**job_document(stored(command="a", upload="."))).oldest_node == "0.2.0"
