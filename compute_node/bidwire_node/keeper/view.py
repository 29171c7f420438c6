"""Which of the machine's files a confined task sees."""

import os
from typing import Literal

from bidwire_shared.wire import Wire

Access = Literal["open", "read_only", "hidden"]


class View(Wire):
    """Real paths, each for all that is below it. The nearest decides, and what none covers is hidden.

    `links` are the links on the way to those paths, each with its target.
    """

    open: tuple[str, ...] = ()
    read_only: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()
    links: tuple[tuple[str, str], ...] = ()

    def rules(self) -> dict[str, Access]:
        """A path that is listed twice gets the lesser access."""
        rules: dict[str, Access] = dict.fromkeys(self.open, "open")
        rules.update(dict.fromkeys(self.read_only, "read_only"))
        rules.update(dict.fromkeys(self.hidden, "hidden"))
        return rules

    def access(self, real_path: str | os.PathLike[str]) -> Access:
        """For a path whose links are resolved. A folder that is open may have hidden parts."""
        rules, path = self.rules(), os.fspath(real_path)
        return rules.get(path) or rules.get(nearest_above(path, rules), "hidden")


def nearest_above(path: str, folders: dict[str, Access]) -> str:
    """Empty if none of `folders` holds it."""
    while (path := path.rpartition("/")[0]) and path not in folders:
        pass
    return path
