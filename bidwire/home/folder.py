"""Where BIDWIRE_HOME is, and the private folders in it."""

import os
from pathlib import Path

from bidwire_shared.errors import ClusterError


def home() -> Path:
    """Where this user's lasting state is. It may not exist yet."""
    if chosen := os.environ.get("BIDWIRE_HOME"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    import platformdirs

    return platformdirs.user_state_path("bidwire")


def up_folder() -> Path:
    return home().resolve() / "up"


def private_folder(folder: Path) -> Path:
    """Make a folder in the home that only this user can enter."""
    try:
        # Tasks under --run-as must be able to pass through the home to their work folders.
        home().mkdir(0o711, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
    except OSError as error:
        raise ClusterError(f"cannot use {folder}: {error.strerror}. Check BIDWIRE_HOME") from None
    return folder
