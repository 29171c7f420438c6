"""Other schedulers' job files, translated into Bidwire's keys. What cannot be kept is refused or named."""

from collections.abc import Callable
from typing import Any

from bidwire.jobfile.fields import Settings
from bidwire.jobfile.foreign import bacalhau, kubernetes
from bidwire.jobfile.foreign.given import Given
from bidwire.jobfile.foreign.unsupported import Unsupported
from bidwire.manifests.field import File

_TRANSLATORS = {"Bacalhau": bacalhau.translate, "Kubernetes": kubernetes.translate}


def translate(
    scheduler: str, source: str, text: str, warn: Callable[[str], None], overrides: Settings | None = None
) -> dict[str, Any]:
    """The job of the file called `source`, in job-file form. `overrides` may give what the file lacks."""
    unsupported, document = Unsupported(source), {}
    with unsupported.part():
        document = _TRANSLATORS[scheduler](
            File(source, any_case=True), text, Given(overrides or {}), unsupported
        )
    unsupported.raise_refusals()
    for warning in unsupported.warnings():
        warn(f"{source}: {warning}")
    return {key: value for key, value in document.items() if value not in ("", None, [], {})}
