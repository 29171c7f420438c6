"""Functions that the standard library's pool can pickle too. A test steers them with files."""

import os
import time


def held(gate, value=None):
    """Runs until the gate is opened."""
    open(f"{gate}.entered-{os.getpid()}", "w").close()
    while not os.path.exists(gate):
        time.sleep(0.002)
    return value


def touch(path):
    open(path, "w").close()


def fail(error):
    raise error
