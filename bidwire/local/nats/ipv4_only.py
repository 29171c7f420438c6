"""`python ipv4_only.py PROGRAM ARGS...` turns into PROGRAM, on Linux, as if the machine had no IPv6.

Told to listen on 0.0.0.0, a Go program such as nats-server takes every IPv6 address too, unless it cannot
make an IPv6 socket. It has no setting for that, and a firewall may well cover IPv4 alone.
"""

import ctypes
import errno
import os
import socket
import struct
import sys

# The number of the system call `socket`, on each little-endian processor.
SOCKET_CALL = {
    "x86_64": 41,
    "aarch64": 198,
    "riscv64": 198,
    "loongarch64": 198,
    "ppc64le": 326,
    "armv7l": 281,
}

_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_CALL, _FIRST_ARGUMENT = 0, 16
_FAIL, _ALLOW = 0x0005_0000, 0x7FFF_0000
_SET_NO_NEW_PRIVS, _SET_SECCOMP, _MODE_FILTER = 38, 22, 2


def _refuse_ipv6_sockets() -> None:
    steps = [
        (_LOAD, 0, 0, _CALL),
        (_JUMP_IF_EQUAL, 0, 3, SOCKET_CALL[os.uname().machine]),
        (_LOAD, 0, 0, _FIRST_ARGUMENT),
        (_JUMP_IF_EQUAL, 0, 1, socket.AF_INET6),
        (_RETURN, 0, 0, _FAIL | errno.EAFNOSUPPORT),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl, word = ctypes.CDLL(None, use_errno=True).prctl, ctypes.c_ulong
    for option, *values in (_SET_NO_NEW_PRIVS, word(1), word(0)), (_SET_SECCOMP, word(_MODE_FILTER), program):
        if prctl(option, *values, word(0), word(0)):
            sys.exit(f"cannot keep to IPv4 ({os.strerror(ctypes.get_errno())}): give --listen one address")


if __name__ == "__main__":
    _refuse_ipv6_sockets()
    os.execv(sys.argv[1], sys.argv[1:])
