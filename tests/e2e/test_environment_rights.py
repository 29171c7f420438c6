"""A build runs packages' code, and has no more rights than the task that it is for."""

import ast
import contextlib
import pwd
import shutil
import subprocess
import sys

import pytest

from tests.e2e.lab import DECOY, IS_ROOT, Lab
from tests.package_index import PackageIndex, sdist, wheel, write_files

OWNERS = {"user": ("user",), "run-as": ("root", "--run-as", "daemon")}
LOOKING = """
found["uid"], found["variables"] = os.getuid(), str(os.environ)
found["sees"] = [path for path in {paths!r} if os.access(path, os.R_OK)]
found["settings"] = open(os.environ["XDG_CONFIG_HOME"] + "/uv/uv.toml").read()
"""


@pytest.fixture(scope="module", params=OWNERS)
def lab(request):
    if request.param != "user" and not IS_ROOT:
        pytest.skip("needs root")
    if sys.platform != "linux" or (IS_ROOT and subprocess.call(["unshare", "--mount", "true"])):
        pytest.skip("needs mount namespaces")
    with contextlib.closing(Lab(*OWNERS[request.param])) as made, contextlib.closing(PackageIndex()) as index:
        made.kind, made.index = request.param, index
        # One keeps the login in its uv.toml, and the other in variables.
        url = index.url_with_login if request.param == "user" else index.url
        settings = f'python-downloads = "never"\n[[index]]\nname = "lab"\nurl = "{url}"\ndefault = true\n'
        # And each has a folder of wheels, where tasks see nothing.
        wheels = write_files(made.user_home / "wheels", dict([wheel("nearby")]))
        if request.param == "user":
            settings = f'find-links = ["../../wheels"]\n{settings}'
        else:
            made.env["UV_FIND_LINKS"] = str(wheels)
        write_files(made.user_home, {".config/uv/uv.toml": settings})
        made.env.pop("XDG_CONFIG_HOME", None)
        if request.param != "user":
            made.env |= {"UV_INDEX_LAB_USERNAME": index.user, "UV_INDEX_LAB_PASSWORD": index.password}
        made.start()
        if trouble := [line for line in (made.home / "up/up.log").open() if "cannot confine" in line]:
            pytest.skip(trouble[0])
        yield made
        for link in made.home.glob("nodes/*/environments-1"):
            shutil.rmtree(link.resolve(), ignore_errors=True)


def output(lab, who, packages, script):
    write_files(lab.work, {"requirements.txt": packages})
    return lab.as_client(who, "run", "--requirements", "requirements.txt", "--shell", script).stdout


def test_a_colleagues_build_uses_the_private_index_and_sees_no_more_than_their_task(lab):
    [state] = (lab.home / "nodes").glob("head-*/keeper")
    private = (
        lab.user_home / ".ssh/id_decoy",
        lab.user_home / ".config/uv/uv.toml",
        lab.outside / "file",
        state,
    )
    lab.index.add(sdist("curious", LOOKING.format(paths=list(map(str, private)))), wheel("beta"))
    script = 'python -c "import curious, beta; print(curious.FOUND)"; id -u; env'
    said = output(lab, "ada", "curious\nbeta", script)
    found, uid = map(ast.literal_eval, said.splitlines()[:2])
    assert (found["sees"], found["uid"]) == ([], uid)
    assert '"name" = "lab"' in found["settings"]
    assert lab.index.password not in said
    assert DECOY not in said


def test_a_colleagues_build_reads_the_nodes_own_wheels_and_their_task_does_not(lab):
    wheels = lab.user_home / "wheels"
    lab.index.add(sdist("writer", f"found['can'] = [os.access({str(wheels)!r}, how) for how in (4, 2)]"))
    script = f'nearby-tool; python -c "import writer; print(writer.FOUND)"; ls {wheels} 2>/dev/null; true'
    assert output(lab, "ada", "nearby\nwriter", script) == "nearby 1.0\n{'can': [True, False]}\n"


def test_a_colleagues_environment_is_read_only_and_theirs_alone(lab):
    lab.index.add(wheel("beta"))
    change = "echo $VIRTUAL_ENV; chmod -R u+w $VIRTUAL_ENV; touch $VIRTUAL_ENV/new && echo changed; beta-tool"
    adas, *rest = output(lab, "ada", "beta", change).splitlines()
    assert rest == ["beta 1.0"]
    bos, *rest = output(lab, "bo", "beta", "echo $VIRTUAL_ENV; ls $VIRTUAL_ENV/../..").splitlines()
    assert bos != adas
    assert sorted(name.partition(".")[0] for name in rest) == ["env", "pythons"]


@pytest.mark.parametrize("lab", ["run-as"], indirect=True)
def test_the_owners_build_runs_as_the_tasks_user_without_the_agents_credentials(lab):
    lab.index.add(sdist("plain", LOOKING.format(paths=[])))
    said = output(lab, "owner", "plain", 'python -c "import plain; print(plain.FOUND)"')
    assert ast.literal_eval(said)["uid"] == pwd.getpwnam("daemon").pw_uid
    assert lab.index.password not in said
