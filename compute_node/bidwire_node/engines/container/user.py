"""Makes a user of the node at home in an image that does not know it.

Docker's `--user` gives no passwd entry, USER or HOME, and PyTorch fails on import without them.
"""

import os
import pwd
import re
from pathlib import Path
from typing import NamedTuple

from bidwire_node.engines.container.images import Contents

# Not below /home, which a job may mount from the node.
HOME = "/bidwire-home"


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...] = ()

    @property
    def flags(self) -> list[str]:
        # With its groups, it may read in a mount what it may on the node.
        return [f"--user={self.uid}:{self.gid}", *(f"--group-add={gid}" for gid in self.groups)]

    @property
    def env(self) -> dict[str, str]:
        return {"USER": self.name, "LOGNAME": self.name, "HOME": HOME}


def account_of(user: pwd.struct_passwd | None, rootless: bool) -> Account:
    """The tasks' user, or without one the agent's, as a container knows it."""
    if user:
        return Account(
            user.pw_name, user.pw_uid, user.pw_gid, tuple(os.getgrouplist(user.pw_name, user.pw_gid))
        )
    if rootless:
        return Account("root", 0, 0)
    try:
        name = pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        name = "bidwire"
    return Account(name, os.geteuid(), os.getegid(), tuple(os.getgroups()))


def home_folder(private: Path) -> Path:
    return private / "home"


def make_account(account: Account, contents: Contents, private: Path) -> dict[str, Path]:
    """Its home, and the image's files of users and groups with it added, by their targets. Blocks."""
    name, uid, gid, _ = account
    made = {HOME: home_folder(private)}
    made[HOME].mkdir(0o700)
    if os.geteuid() == 0:
        os.chown(made[HOME], uid, gid)
    # First, since the image may have another user of that name or number.
    files = {"passwd": (f"{name}:x:{uid}:{gid}::{HOME}:/bin/sh", *contents.passwd)}
    if not any(re.match(rf"[^:]*:[^:]*:{gid}:", line) for line in contents.group):
        files["group"] = (*contents.group, f"{name}:x:{gid}:")
    for file, lines in files.items():
        made[f"/etc/{file}"] = path = private / file
        path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        path.chmod(0o644)
    return made
