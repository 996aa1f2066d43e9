"""Gives a forked child its own copy of the pinned results, as it gets of any ordinary array.

The driver maps pinned memory as shared. A child would otherwise see its array change when the parent reuses the block.
"""

import ctypes
import mmap
import os
import threading
import weakref

import numpy as np

_MAP_FIXED = 0x10  # from sys/mman.h

_libc = ctypes.CDLL(None)
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *3 * [ctypes.c_int], ctypes.c_long)
_results: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
_forking = threading.local()


def keep_private(block: np.ndarray) -> None:
    """The block starts at a page's start, and shares its last page with no other."""
    _results[id(block)] = block


def _copy_results() -> None:
    blocks = (reference() for reference in _results.valuerefs())
    _forking.copies = [(block, block.copy()) for block in blocks if block is not None]


def _drop_copies() -> None:
    _forking.copies = []


def _map_copies() -> None:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    for block, copy in _forking.copies:
        _libc.mmap(block.ctypes.data, block.nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
        block[:] = copy
    _results.clear()
    _drop_copies()


os.register_at_fork(before=_copy_results, after_in_parent=_drop_copies, after_in_child=_map_copies)
