"""A command on a terminal of its own, and a stream that is read until it has shown something."""

import contextlib
import fcntl
import os
import termios
import threading

from tests.cluster import PATIENCE_S, until

# Prints its port, and then sends back what each connection sends.
ECHO_SERVER = """
import socket, threading
def echo(peer):
    with peer:
        while data := peer.recv(65536):
            peer.sendall(data)
server = socket.create_server(("127.0.0.1", 0))
print(server.getsockname()[1])
while True:
    threading.Thread(target=echo, args=server.accept()[:1]).start()
"""


class Terminal:
    """It is the command's controlling terminal, with 100 columns and 30 rows."""

    def __init__(self, cluster, *args, env=None):
        self.keys, self._end = os.openpty()
        self.resize(100, 30)
        self._modes, self.text = termios.tcgetattr(self._end), ""
        self.process = cluster.popen(
            *args,
            env={"TERM": "xterm"} | (env or {}),
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
            **dict.fromkeys(("stdin", "stdout", "stderr"), self._end),
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with contextlib.suppress(OSError):
            while piece := os.read(self.keys, 65536):
                self.text += piece.decode(errors="replace")

    def resize(self, columns, rows):
        termios.tcsetwinsize(self.keys, (rows, columns))

    def type(self, keys):
        until(lambda: termios.tcgetattr(self._end) != self._modes, "the terminal to be raw")
        os.write(self.keys, keys.encode())

    def shows(self, text):
        until(lambda: text in self.text, repr(text))

    def end(self, code):
        """Gives all that it showed. The terminal must be as it was."""
        assert self.process.wait(PATIENCE_S) == code, self.text
        assert termios.tcgetattr(self._end) == self._modes
        os.close(self._end)
        self._reader.join()
        os.close(self.keys)
        return self.text


def read_until(stream, text):
    shown = b""
    while text not in shown:
        piece = stream.read()
        assert piece, shown
        shown += piece.data
    return shown
