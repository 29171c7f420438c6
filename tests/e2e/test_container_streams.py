"""Streams into a task that is a container."""

import pytest

from bidwire import ClusterError
from tests.cluster import PATIENCE_S, until
from tests.e2e.errands import errands  # noqa: F401
from tests.e2e.terminals import ECHO_SERVER, read_until
from tests.podman import IMAGE, podman  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(podman, errands):  # noqa: F811
    errands.cluster.env |= podman.env
    errands.add_node("a", engines=["container", "process"])
    return errands


def test_its_command_reads_the_input(site):
    job = site.client.submit(["wc", "-c"], image=IMAGE, stdin=True)
    job.attach().communicate(bytes(3_000_000))
    assert (site.end(job).exit_code, job.stdout()) == (0, b"3000000\n")


def test_a_shell_in_it_has_a_size_and_ctrl_c_and_stops_at_once(site):
    job = site.client.shell(image=IMAGE, kill_grace="1h")
    with job.attach() as shell:
        read_until(shell, b"# ")
        shell.resize(90, 20)
        shell.write(b"until stty size | grep 20; do :; done; sh -c 'echo sleeps-$((1+1)); exec sleep 600'\n")
        assert b"20 90" in read_until(shell, b"sleeps-2")
        shell.write(b"\x03")
        read_until(shell, b"# ")
        shell.write(b"echo code $?\n")
        read_until(shell, b"code 130")
    job.cancel()
    assert job.wait(PATIENCE_S).state == "cancelled"


@pytest.mark.filterwarnings("ignore:left out")
def test_commands_and_copies_are_inside_it(site, tmp_path):
    job = site.client.submit(["sleep", "600"], image=IMAGE, env={"A": "b", "LINES": "1\n2"}, workdir="/etc")
    result = job.exec('cat > made; pwd; echo "$A $LINES"; ls /usr', stdin=True).communicate(b"given")
    assert (result.exit_code, result.stdout) == (1, b"/etc\nb 1\n2\n")
    assert job.cp("made", tmp_path).read_text() == (job.cp("/etc", tmp_path) / "made").read_text() == "given"
    assert b"/dev/pts/" in job.exec(["tty"], tty=True).communicate().stdout
    with job.exec("echo ready; exec sleep 777") as left:
        left.read()
    until(lambda: b"777" not in job.exec(["ps"]).communicate().stdout, "the hang-up")
    with job.exec("echo ready; cat; touch whole; : 778", stdin=True) as cut:
        cut.read()
    until(lambda: b"778" not in job.exec(["ps"]).communicate().stdout, "the hang-up")
    assert job.exec("test -e whole").communicate().exit_code == 1
    job.cancel()


def test_its_ports_are_its_own_and_not_the_nodes(site):
    outside = site.client.submit(["python3", "-c", ECHO_SERVER])
    job = site.client.submit("echo inside > page; httpd -p 127.0.0.1:80; echo ready; sleep 600", image=IMAGE)
    site.printed(job, "ready")
    assert job.connect(80).communicate(b"GET /page HTTP/1.0\r\n\r\n").stdout.endswith(b"inside\n")
    with pytest.raises(ClusterError, match="nothing listens"):
        job.connect(int(until(outside.stdout)))
    job.cancel()
