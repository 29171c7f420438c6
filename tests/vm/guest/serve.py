#!/usr/bin/python3
"""Runs the host's scripts, one at a time.

All is JSON, a value a line. A script is answered with each line that it prints, and then its exit code.
"""

import glob
import json
import subprocess
import time

while not (ports := glob.glob("/dev/vport*")):
    time.sleep(0.1)

with open(ports[0], "r+b", buffering=0) as port:

    def send(value):
        data = json.dumps(value).encode() + b"\n"
        while data:
            data = data[port.write(data) :]

    send("ready")
    for request in open(port.fileno(), "rb", closefd=False):  # noqa: SIM115
        with subprocess.Popen(
            ["bash", "-euo", "pipefail", "-c", json.loads(request)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as script:
            for line in script.stdout:
                send(line.decode(errors="replace").removesuffix("\n"))
        send(script.returncode)
