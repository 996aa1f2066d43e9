"""A Saved whose memory the caller holds as an array, as an autograd engine must: it may move or recompute any array."""

from collections.abc import Mapping
from typing import Any

from warpmark.recurrent.planning import plan_forward
from warpmark.runtime.arrays import Array
from warpmark.runtime.device import open_device
from warpmark.runtime.operation import ANY_ORIGIN, Saved
from warpmark.runtime.plan import SAVED
from warpmark.runtime.views import View


class Kept(Saved):
    """Given an address, it serves a backward call on any arrays: the caller vouches for their values."""

    __slots__ = ()

    def __init__(self, address: int = 0) -> None:
        self._origin, self._address, self._owners = ANY_ORIGIN, address, None

    @property
    def memory(self) -> Array:
        """The bytes that a forward call left."""
        owners: Any = self._owners
        return owners[0]


def kept_bytes(device: int, views: Mapping[str, View], include_current: bool, return_state: bool) -> int:
    """How much a forward call leaves. The views' strides play no part."""
    return plan_forward(open_device(device).gpu, views, True, include_current, return_state).sizes[SAVED]
