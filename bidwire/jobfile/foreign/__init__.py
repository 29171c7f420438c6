"""Other schedulers' job files, translated into Bidwire's keys. What cannot be kept is refused or named."""

from collections.abc import Callable
from typing import Any

from bidwire.jobfile.foreign import bacalhau, kubernetes
from bidwire.jobfile.foreign.losses import Losses
from bidwire.jobfile.variables import FromCaller, Verbatim
from bidwire.manifests.field import File

_TRANSLATORS = {"Bacalhau": bacalhau.translate, "Kubernetes": kubernetes.translate}


def translate(
    scheduler: str,
    source: str,
    text: str,
    warn: Callable[[str], None],
    overrides: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """The job of the file called `source`, in job-file form."""
    losses = Losses()
    document = _TRANSLATORS[scheduler](File(source, any_case=True), text, losses)
    for warning in losses.warnings():
        warn(f"{source}: {warning}")
    env = document.get("env", {})
    document["env"] = {
        name: value if isinstance(value, FromCaller) else Verbatim(value) for name, value in env.items()
    }
    return {key: value for key, value in document.items() if value not in ("", None, [], {})}
