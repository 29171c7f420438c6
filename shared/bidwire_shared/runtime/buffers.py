"""Spares a process that moves chunks of files a fresh piece of memory for each."""

_KEPT_BYTES = 12 * 2**20


def reuse_buffers() -> None:
    """glibc gives large buffers back to the kernel, whose page faults then cost more than the copying does.

    Once it has freed a larger one it keeps them, up to twice that size (see M_MMAP_THRESHOLD in mallopt(3)).
    This one is never touched, and so takes no memory.
    """
    bytes(_KEPT_BYTES)
