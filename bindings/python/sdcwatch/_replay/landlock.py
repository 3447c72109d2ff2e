"""Has the kernel refuse this process's writes, through Linux's Landlock."""

import ctypes
import os
import struct
from collections.abc import Iterable
from pathlib import Path

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # The same on every architecture.
_NO_NEW_PRIVILEGES = 38
_WRITE, _MAKE_AND_REMOVE, _REFER, _TRUNCATE = 1 << 1, 0x1FF << 4, 1 << 13, 1 << 14
_CONNECT_TCP = 1 << 1

_libc = ctypes.CDLL(None, use_errno=True)


def restrict(writable: Iterable[Path], may_connect: bool) -> None:
    """From now on this thread, and all that it starts, can write only in those folders.

    Raises `OSError` where the kernel lacks Landlock. TCP can be refused only from Linux 6.7 on.
    """
    version = _call(_CREATE_RULESET, None, 0, 1)
    rights = _WRITE | _MAKE_AND_REMOVE | (version >= 2) * _REFER | (version >= 3) * _TRUNCATE
    handled = struct.pack("QQ", rights, 0 if may_connect or version < 4 else _CONNECT_TCP)
    rules = _call(_CREATE_RULESET, handled, len(handled), 0)
    for folder in writable:
        opened = os.open(folder, os.O_PATH)
        _call(_ADD_RULE, rules, 1, struct.pack("=Qi", rights, opened), 0)
        os.close(opened)
    _libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    _call(_RESTRICT_SELF, rules, 0)
    os.close(rules)


def _call(*arguments: int | bytes | None) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    if (result := int(_libc.syscall(*words))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
