"""What is read of a job's requirements, and sent for uv."""

import json
import tempfile
import tomllib
from pathlib import Path

import pytest

from bidwire.client.requirements_upload import fill_folder
from bidwire.jobfile.job import job_document, load_job, make_job
from bidwire_shared.errors import InputError
from tests.package_index import write_files


@pytest.fixture
def here(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    return folder


def sent(name="requirements.txt"):
    with tempfile.TemporaryDirectory() as made:
        fill_folder(Path(made), make_job(command="true", requirements=name).requirements.path)
        files = {str(p.relative_to(made)): p.read_bytes() for p in Path(made).rglob("*") if p.is_file()}
    return {path.removeprefix("files/"): content for path, content in files.items()}


def project_in(files, path="pyproject.toml"):
    return tomllib.loads(files[path].decode())["project"]


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbfnumpy==2.0\r\nrich\r\n",
        "numpy==2.0\r\nrich".encode("utf-16"),
        b"numpy==2.0  # caf\xe9\n  rich \t\n\n\n",
        "numpy==2.0\xa0\rrich\r".encode(),
    ],
)
def test_a_list_means_the_same_however_it_was_saved(here, saved):
    write_files(here, {"requirements.txt": saved})
    assert sent()["requirements.txt"] == b"numpy==2.0\nrich\n"


def test_includes_are_followed_once_from_the_file_that_names_them(here):
    files = {
        "requirements/gpu.txt": "# GPU\n--requirement=base.txt\n-c ../../pins.txt\n"
        "torch==2 \\\n  --hash=sha256:0\n",
        "requirements/base.txt": "-rgpu.txt\n-e git+https://${TOKEN}@host/x.git@v1#egg=x\n",
        "../pins.txt": "torch<3",
    }
    write_files(here, files)
    found = sent("requirements/gpu.txt")
    assert found["project/requirements/gpu.txt"].decode().split("\n") == [
        *("", "-r ./base.txt", "-c ./../../pins.txt", "torch==2 --hash=sha256:0", "")
    ]
    assert (
        found["project/requirements/base.txt"] == b"-r ./gpu.txt\ngit+https://${TOKEN}@host/x.git@v1#egg=x\n"
    )
    assert found["pins.txt"] == b"torch<3\n"
    assert make_job(command="true", requirements="requirements/gpu.txt").requirements.variables == ("TOKEN",)


def test_wheels_here_are_sent_and_other_full_paths_are_the_nodes(here):
    lines = f"a @ file://{here}/a-1-py3-none-any.whl ; os_name == 'posix'\n-f wheels\n-f /opt\n/nodes/b.whl\n"
    write_files(
        here, {"requirements.txt": lines, "a-1-py3-none-any.whl": "a", "wheels/c.whl": "c", "wheels/x": ""}
    )
    found = sent()
    assert found.keys() == {"recipe-1.json", "requirements.txt", "a-1-py3-none-any.whl", "wheels/c.whl"}
    assert found["requirements.txt"].split() == (
        b"a @ ./a-1-py3-none-any.whl ; os_name == 'posix' -f ./wheels -f /opt /nodes/b.whl".split()
    )


def test_nothing_but_the_dependencies_changes_what_is_sent(here):
    pyproject = '[project]\nname = "m"\ndynamic = ["version"]\ndependencies = ["rich"]\n[build-system]\n'
    write_files(here, {"pyproject.toml": pyproject, "src/m/__init__.py": "", ".python-version": "3.12\n"})
    before = sent("pyproject.toml")
    write_files(here, {"pyproject.toml": f"{pyproject}[tool.ruff]\nfix = true", "src/m/__init__.py": "x = 1"})
    assert sent("uv.lock") == before
    assert json.loads(before["recipe-1.json"])["python"] == "3.12"
    spec = make_job(command="true", requirements="pyproject.toml")
    assert spec.requirements.import_paths == (f"{here}/src", str(here))


@pytest.mark.parametrize(
    "files",
    [
        {"setup.py": "NEEDS = ['rich>=13']\nsetuptools.setup(name='m', install_requires=NEEDS)"},
        {"setup.py": "setup(install_requires=read())", "requirements.txt": "rich>=13 # why\n-e ."},
        {"setup.py": "setup()", "setup.cfg": "[options]\ninstall_requires =\n  rich>=13\n"},
        {
            "pyproject.toml": '[project]\nname = "m"\ndynamic = ["dependencies"]\n'
            '[tool.setuptools.dynamic]\ndependencies = {file = ["needs.in"]}',
            "needs.in": "rich>=13",
        },
    ],
)
def test_an_editable_projects_dependencies_are_read_without_running_it(here, files):
    write_files(here, files | {"all.txt": "-e ."})
    assert project_in(sent("all.txt"))["dependencies"] == ["rich>=13"]


def test_a_member_of_a_workspace_brings_the_lock_and_the_other_members(here):
    files = {
        "pyproject.toml": '[tool.uv.workspace]\nmembers = ["parts/*"]',
        "uv.lock": "version = 1",
        "parts/app/pyproject.toml": '[project]\nname = "app"',
        "parts/lib/pyproject.toml": '[project]\nname = "lib"',
    }
    write_files(here, files)
    found = sent("parts/app/pyproject.toml")
    assert found.keys() == {"recipe-1.json", *files}
    assert json.loads(found["recipe-1.json"])["folder"] == "parts/app"
    exported = {
        "requirements.txt": "-e parts/app\n-e parts/lib",
        "pylock.toml": "".join(
            f'[[packages]]\ndirectory = {{path = "parts/{name}", editable = true}}\n'
            for name in ("app", "lib")
        ),
    }
    for name in exported:
        write_files(here, exported)
        assert sent(name).keys() > {
            "pyproject.toml",
            "parts/app/stub_backend.py",
            "parts/lib/stub_backend.py",
        }


@pytest.mark.parametrize(
    ("name", "files", "reason"),
    [
        ("requirements.txt", {}, "No such file"),
        (".", {}, "is not a file"),
        ("a.txt", {"a.txt": "rich\n-r b.txt"}, "a.txt, line 2: cannot read"),
        ("a.txt", {"a.txt": "./dist/x.whl"}, "does not exist"),
        ("a.txt", {"a.txt": "-e ."}, "has no pyproject.toml or setup.py"),
        ("a.txt", {"a.txt": "-e .", "setup.py": "setup(install_requires=f())"}, "only running"),
        ("a.txt", {"a.txt": b"\0\1"}, "is not text"),
        ("a.txt", {"a.txt": "#" * (2**24 + 1)}, "above the limit"),
        ("environment.yml", {"environment.yml": ""}, "uv does not read"),
        ("pyproject.toml", {"pyproject.toml": "[project"}, "line 1"),
        ("pyproject.toml", {"pyproject.toml": "[tool.ruff]"}, "no [project] table"),
        ("pyproject.toml", {"pyproject.toml": '[project]\nname = "m"\ndependencies = "x"'}, "dependencies"),
        ("pyproject.toml", {"pyproject.toml": '[tool.poetry.dependencies]\nx = "1"'}, "poetry export"),
        ("a.py", {"a.py": "import rich"}, "has no `# /// script` block"),
        ("a.py", {"a.py": "# /// script\nimport rich"}, "does not end"),
        ("a.py", {"a.py": "\n# /// script\n# dependencies = rich\n# ///"}, "line 3"),
    ],
)
def test_a_mistake_is_refused_at_once_with_the_reason(here, name, files, reason):
    write_files(here, files)
    with pytest.raises(InputError) as refusal:
        make_job(command="true", requirements=name)
    assert reason in str(refusal.value)


def test_a_container_cannot_have_them(here):
    write_files(here, {"requirements.txt": "rich"})
    with pytest.raises(InputError, match="install them in the image"):
        make_job(image="python:3.12", requirements="requirements.txt")


def test_a_job_file_names_them_from_its_own_folder(here):
    write_files(here, {"jobs/job.yaml": "command: 'true'\nrequirements: needs.txt", "jobs/needs.txt": "rich"})
    assert job_document(load_job("jobs/job.yaml"))["requirements"] == f"{here}/jobs/needs.txt"
