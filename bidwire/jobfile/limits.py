"""How large and how deep a job file may be."""

MAX_FILE_BYTES = 1024 * 1024
MAX_DEPTH = 16
