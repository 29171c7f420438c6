"""What commands do on a real terminal, and in a shell."""

import contextlib
import fcntl
import os
import pty
import re
import signal
import struct
import subprocess
import termios
import threading

import pytest

from tests.cluster import BIDWIRE, until
from tests.e2e.scene import Held, look, start

COLOUR = re.compile(r"\x1b\[[0-9;]*m")
RESTORED = "\x1b[?25h\x1b[?1049l"
TRICK = "\x1b]0;x\x07[bold]\x9b2J\u202e"
SHOWN = r"\x1b]0;x\x07[bold]\x9b2J\u202e"


@pytest.fixture(scope="module")
def live(module_cluster):
    return start(module_cluster, a="--cpu 4 --gpus 2xT4:16GiB --pool east")


class Terminal:
    """A command on a terminal of 80 by 24, which is its stdin, stdout and stderr."""

    def __init__(self, cluster, *args, env=None, **streams):
        self.keys, end = pty.openpty()
        fcntl.ioctl(end, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 80, 0, 0))
        env = {"TERM": "xterm", "NO_COLOR": "", "PYTHONUTF8": "1"} | (env or {})
        self.process = cluster.popen(*args, env=env, **{"stdin": end, "stdout": end, "stderr": end} | streams)
        os.close(end)
        self._drawn = b""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with contextlib.suppress(OSError):
            while piece := os.read(self.keys, 65536):
                self._drawn += piece

    @property
    def text(self):
        return self._drawn.decode(errors="replace")

    def shows(self, text):
        until(lambda: text in COLOUR.sub("", self.text), repr(text))

    def end(self, code=0):
        assert self.process.wait() == code, self.text
        self._reader.join()
        self.echoes = bool(termios.tcgetattr(self.keys)[3] & termios.ECHO)
        os.close(self.keys)
        return self.text


def left_on_screen(text):
    return [line.rpartition("\r\x1b[K")[2] for line in text.split("\r\n")]


def test_top_follows_the_cluster_and_gives_the_terminal_back(live):
    top = Terminal(live, "top")
    top.shows("nothing runs or waits")
    job = Held(live, "--name", "train", "--gpu", "1")
    top.shows("████████ ········ T4")
    top.shows("awarded")
    job.release()
    os.write(top.keys, b"\x1b[Bsq")
    assert top.end().endswith(RESTORED)
    assert top.echoes


def test_top_obeys_no_color_and_cleans_up_after_a_signal(live):
    top = Terminal(live, "top", env={"NO_COLOR": "1"})
    top.shows("q quit")
    top.process.send_signal(signal.SIGTERM)
    drawn = top.end(143)
    assert (COLOUR.search(drawn), drawn.endswith(RESTORED), top.echoes) == (None, True, True)


def test_top_prints_one_plain_frame_without_a_terminal(live):
    printed = live.cli("top", "--pool", "east", env={"PYTHONIOENCODING": "ascii"}).stdout
    assert (printed.replace("\n", "").isprintable(), "........ T4" in printed) == (True, True)
    assert "choose from east" in live.cli("top", "--pool", "west", code=2).stderr


@pytest.mark.parametrize(
    ("env", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False), ({"TERM": "dumb"}, False)]
)
def test_tables_have_colour_only_where_it_is_wanted(live, env, coloured):
    assert bool(COLOUR.search(Terminal(live, "nodes", env=env).end())) == coloured


def test_the_bar_of_run_stays_below_the_output_and_leaves_no_trace(live):
    script = (
        "echo out $BIDWIRE_TASK_INDEX; test $BIDWIRE_TASK_INDEX = 0 || until test -e go; do sleep .1; done"
    )
    run = Terminal(live, "run", "--count", "2", "--shell", f"{script}; echo last")
    run.shows("━ 1/2")
    (live.work / "go").touch()
    lines = [line for line in left_on_screen(run.end()) if not line.startswith("bidwire: ")]
    assert sorted(lines) == ["", "[0] last", "[0] out 0", "[1] last", "[1] out 1"]


def test_wait_draws_a_bar_on_a_terminal_only(live):
    job = live.submit("--count", "2", "--", "true")
    drawn = Terminal(live, "wait", job, stdout=subprocess.DEVNULL).end()
    assert ("2/2" in drawn, left_on_screen(drawn)) == (True, [""])
    assert live.cli("wait", job).stderr == ""


def test_uploads_and_get_draw_a_bar_that_leaves_no_trace(live):
    (live.work / "sent").write_text("x")
    name = "[red]x[/red] :smile:"
    flags = "--name", name, "--upload", "sent", "--output", "out"
    drawn = Terminal(live, "submit", *flags, "--", "touch", "out").end()
    job, rest = left_on_screen(drawn)
    assert ("uploading" in drawn, rest) == (True, "")
    assert name in Terminal(live, "wait", job).end()
    drawn = Terminal(live, "get", job).end()
    assert ("fetched 0 of 1" in drawn, left_on_screen(drawn)) == (True, ["results/0", ""])


def test_commands_that_draw_nothing_do_not_import_rich(live):
    job = live.submit("--count", "2", "--", "true")
    for args in (["wait", job], ["logs", job], ["jobs"], ["top", "--json"], ["run", "--count", "2", "true"]):
        assert " rich" not in live.cli(*args, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr, args


def test_top_draws_nothing_into_a_pipe_and_ends_quietly_when_it_is_closed(live):
    printed = live.cli("top", env={"FORCE_COLOR": "1", "TTY_COMPATIBLE": "1", "TERM": "xterm"}).stdout
    assert ("\x1b" in printed, " \n" in printed) == (False, False)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed:
        assert live.cli("top", stdout=closed, code=141).stderr == ""


def test_others_text_never_acts_on_the_terminal(live):
    hook = live.folder / "hook"
    hook.write_text(
        "#!/bin/sh\nprintf %s '" + r'{"decline": "no\n\u001b]0;x\u0007[bold]\u009b2J\u202e"}' + "'\n"
    )
    hook.chmod(0o755)
    live.add_node("picky", "--pool", "picky", "--bid-hook", hook, "--label", "note=[red]")
    job = live.submit(
        "--name", "[bold]\u202e", "--select", "name=picky", "--matrix", f"x={TRICK}", "--", "echo", "{{x}}\n"
    )
    until(lambda: "bold" in look(live, "why", job)["summary"], "the decline")
    expected = {
        ("status", job): f"x={SHOWN}",
        ("why", job): rf"no\n{SHOWN}",
        ("bids", "--job", job): rf"no\n{SHOWN}",
        ("top", "--once"): r"[bold]\u202e",
        ("jobs",): r"[bold]\u202e",
        ("nodes",): "note=[red]",
        ("status", job, "--json"): r"\u009b2J\u202e",
    }
    terminals = {args: Terminal(live, *args, env={"NO_COLOR": "1"}) for args in expected}
    for args, terminal in terminals.items():
        printed = terminal.end()
        assert printed.replace("\r\n", "").isprintable(), args
        assert expected[args] in printed, args
    until(lambda: rf"no\n{SHOWN}" in live.requester.log, "the requester's log")
    assert live.requester.log.replace("\n", "").isprintable()
    look(live, "cancel", job)


def test_bash_completes_commands_flags_and_names_from_the_cluster(live):
    for name in ("sweep-1", "sweep $(id)"):
        live.submit("--name", name, "--", "true")
    typed = {"sc": "scale schema", "logs --fo": "--follow", "wait swe": "sweep-1", "top --pool e": "east"}
    script = live.cli("completion", "bash").stdout + "".join(
        f"COMP_WORDS=(bidwire {line}) COMP_CWORD={len(line.split())} COMPREPLY=()\n"
        f'_bidwire_completion {BIDWIRE}; echo "${{COMPREPLY[*]}}"\n'
        for line in typed
    )
    printed = subprocess.run(["bash", "-c", script], env=live.env, capture_output=True, text=True, check=True)
    assert printed.stdout.splitlines() == list(typed.values())
