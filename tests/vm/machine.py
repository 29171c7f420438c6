"""A virtual machine with no network, which runs the shell scripts that it is sent."""

import json
import os
import socket
import subprocess
import time
from pathlib import Path

# Only a hang should fail a wait. On a busy host, a second of an emulated guest can take a minute.
_HOST_PATIENCE_S = 7200
_GUEST_PATIENCE_S = 300

_KVM = ("-accel", "kvm", "-cpu", "host")
# The guest's clock counts a nanosecond an instruction, so its timeouts hold however slow or busy the host is.
_EMULATION = ("-accel", "tcg", "-cpu", "Nehalem", "-icount", "shift=0")
_KERNEL_FLAGS = " ".join(
    [
        "root=/dev/nvme0n1 rootfstype=ext4 rootwait rw console=ttyS0 panic=-1",
        # Printing, hardening and self-tests are slow to emulate.
        "quiet mitigations=off audit=0 init_on_alloc=0 norandmaps cryptomgr.notests",
        # Nothing reaches the disk for its age, nor because it replaces a file: a missing sync should show.
        "rootflags=noauto_da_alloc,commit=3600 sysctl.vm.dirty_writeback_centisecs=0",
    ]
)
_REFRESH_CODE = """
mount -o ro /dev/vda /mnt
rsync -rlpt --delete --exclude=__pycache__ --exclude='*.egg-info' --exclude=lost+found /mnt/ /src/
umount /mnt
/opt/bidwire/bin/python -m compileall -q -x '/(tests|benchmarks|examples)/' /src
sync
"""


def _has_kvm():
    """Some virtual hosts have the device without the processor's support, and a guest then hangs."""
    has_support = not {"vmx", "svm"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())
    return has_support and os.access("/dev/kvm", os.R_OK | os.W_OK)


class Machine:
    """Its disk starts as the image's, and lasts across boots. `folder` gets that and `console.log`."""

    def __init__(self, image, folder):
        self._image = image
        self._disk = folder / "disk.qcow2"
        self.console = folder / "console.log"
        self._qemu = None

    def __enter__(self):
        base = ("-F", "raw", "-b", self._image.disk)
        subprocess.run(["qemu-img", "create", "-q", "-f", "qcow2", *base, self._disk], check=True)
        try:
            self.boot()
            self.run(_REFRESH_CODE)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.cut_power()
        self._disk.unlink()

    def boot(self):
        started = time.monotonic()
        ours, theirs = socket.socketpair()
        command = [
            *("setpriv", "--pdeathsig=KILL", "qemu-system-x86_64", "-nodefaults", "-no-reboot"),
            *(_KVM if _has_kvm() else _EMULATION),
            *("-smp", "1", "-m", "2G", "-nic", "none", "-display", "none", "-device", "virtio-rng-pci"),
            *("-kernel", self._image.kernel, "-append", _KERNEL_FLAGS),
            *("-drive", f"id=root,if=none,format=qcow2,cache=writeback,file={self._disk}"),
            *("-device", "nvme,drive=root,serial=root"),
            *("-drive", f"if=virtio,format=raw,readonly=on,file={self._image.tree}"),
            *("-chardev", f"file,id=console,append=on,path={self.console}", "-serial", "chardev:console"),
            *("-chardev", f"socket,id=commands,fd={theirs.fileno()}", "-device", "virtio-serial-pci"),
            *("-device", "virtserialport,chardev=commands,name=commands"),
        ]
        with ours, theirs:
            self._qemu = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
            ours.settimeout(_HOST_PATIENCE_S)
            self._port = ours.makefile("rwb")
        assert self._receive() == "ready"
        print(f"booted in {time.monotonic() - started:.0f} s")

    def cut_power(self):
        """Loses the guest's page cache, and whatever its disk took as new blocks since the last flush.

        With `cache=writeback`, qemu keeps the map of new blocks in its own memory until the guest flushes.
        """
        if qemu := self._qemu:
            self._qemu = None
            qemu.kill()
            qemu.wait()

    def reboot(self):
        self._send("systemctl reboot")
        self._qemu.wait(_HOST_PATIENCE_S)
        self.boot()

    def lines(self, script):
        """Yields what a bash script prints, as it prints it. Fails if any of its commands does."""
        self._send(script)
        while isinstance(answer := self._receive(), str):
            yield answer
        if answer != 0:
            self._send("journalctl --boot --lines=60 --output=short-monotonic")
            while isinstance(line := self._receive(), str):
                print(line)
            raise AssertionError(f"this exited with {answer}:\n{script}")

    def run(self, script):
        """What the script printed, which also goes to the test's output."""
        started, printed = time.monotonic(), []
        print(f"$ {script.strip()}")
        for line in self.lines(script):
            print(f"  {line}")
            printed.append(line)
        print(f"({time.monotonic() - started:.0f} s)")
        return "\n".join(printed)

    def until(self, condition):
        """Wait until a command succeeds."""
        self.run(f"until ({condition}) &>/dev/null; do ((SECONDS < {_GUEST_PATIENCE_S})); sleep 2; done")

    def _send(self, script):
        self._port.write(json.dumps(script).encode() + b"\n")
        self._port.flush()

    def _receive(self):
        line = self._port.readline()
        if not line.endswith(b"\n"):
            raise EOFError(f"the machine has stopped: see {self.console}")
        return json.loads(line)
