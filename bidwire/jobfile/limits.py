"""How large and how deep a job file may be."""

from bidwire_shared.errors import InputError

MAX_FILE_BYTES = 1024 * 1024
MAX_DEPTH = 16


def too_deep() -> InputError:
    return InputError(f"lists and maps nest deeper than the limit of {MAX_DEPTH} levels")
