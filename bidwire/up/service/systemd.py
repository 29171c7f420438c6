"""The calls to systemd, for the system's units and for a user's own."""

import os
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from bidwire_node.keeper.processes.scope import find_service
from bidwire_shared.errors import ClusterError
from bidwire_shared.runtime.host_id import user_name

SYSTEM, USER = "--system", "--user"
_MANAGER_START_S = 60.0


@dataclass(frozen=True)
class Unit:
    """`manager` is `SYSTEM` or `USER`."""

    name: str
    manager: str

    @property
    def path(self) -> Path:
        return unit_folder(self.manager) / self.name

    @property
    def environment_path(self) -> Path:
        return self.path.with_suffix(".env")

    @property
    def journal_command(self) -> str:
        return f"journalctl {'--user-unit' if self.manager == USER else '--unit'} {self.name}"

    def do(self, *verb: str) -> None:
        systemctl(self.manager, *verb, "--", self.name)

    def show(self, setting: str) -> str:
        return systemctl(self.manager, "show", "--value", f"--property={setting}", "--", self.name)

    def has_stopped(self) -> bool:
        """For good: systemd is not about to start it again."""
        return self.show("ActiveState") in ("inactive", "failed")

    def names_program(self, python: str) -> bool:
        return f"{os.path.dirname(python)}/" in self.show("ExecStart")


def own_manager() -> str:
    return SYSTEM if os.geteuid() == 0 else USER


def unit_folder(manager: str) -> Path:
    if manager == SYSTEM:
        return Path("/etc/systemd/system")
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "systemd", "user")


def systemctl(manager: str, *arguments: str) -> str:
    return _run("systemctl", manager, "--no-ask-password", *arguments)


def running_unit(pid: int) -> Unit | None:
    """The service whose main process this is. A shell, and so a detached daemon, may be within another."""
    try:
        service = find_service(Path(f"/proc/{pid}/cgroup").read_text())
        unit = Unit(service.name, service.manager) if service else None
        return unit if unit and unit.show("MainPID") == str(pid) else None
    except (OSError, ClusterError):
        return None


def require_systemd() -> None:
    try:
        systemctl(SYSTEM, "show", "--property=Version")
    except ClusterError:
        raise ClusterError(
            "this machine does not run systemd, so nothing was installed. `bidwire install-service --print`"
            " shows the command and the variables to give your own service manager",
            "no_systemd",
        ) from None


def keep_user_manager() -> None:
    """Without lingering, a user's services start at a login and end with it."""
    name = user_name()
    if not Path("/var/lib/systemd/linger", name).exists():
        try:
            _run("loginctl", "--no-ask-password", "enable-linger", str(os.getuid()))
        except ClusterError as error:
            raise ClusterError(
                f"your services would not start at boot, so nothing was installed ({error.message})."
                f" Have an administrator run `sudo loginctl enable-linger {name}`, and try again",
                "no_lingering",
            ) from None
    deadline = time.monotonic() + _MANAGER_START_S
    while True:
        try:
            systemctl(USER, "show", "--property=Version")
            return
        except ClusterError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.2)


def _run(*command: str) -> str:
    # After `su` or `sudo`, the variables are missing or lead to another user's manager.
    environment = os.environ | {"XDG_RUNTIME_DIR": f"/run/user/{os.getuid()}"}
    environment.pop("DBUS_SESSION_BUS_ADDRESS", None)
    shown = " ".join(word for word in command if word not in ("--no-ask-password", "--", SYSTEM))
    try:
        done = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
    except OSError as error:
        raise ClusterError(f"cannot run {command[0]}: {error.strerror}", "service_failed") from None
    if done.returncode:
        cause = " ".join(done.stderr.decode(errors="replace").split())
        advice = " Run that with sudo" if SYSTEM in command and os.geteuid() else ""
        raise ClusterError(f"`{shown}` failed: {cause}{advice}", "service_failed")
    return os.fsdecode(done.stdout).strip()
