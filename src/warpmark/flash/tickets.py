"""Numbers that stand for page plans where only tensors can go, as in a graph that PyTorch compiled."""

import itertools
import weakref
from typing import Any

import numpy as np

from warpmark.runtime.arrays import imported_torch

_numbers = itertools.count()
_plans: dict[int, Any] = {}


def issue_ticket(plan: object) -> Any:
    """A host array of one number. It keeps `plan` alive, so `plan` must not hold it.

    It is a tensor if PyTorch is in use: its compiler takes NumPy arrays too, but not under `inference_mode`.
    """
    number = next(_numbers)
    ticket = np.array([number])
    _plans[number] = plan
    weakref.finalize(ticket, _plans.pop, number).atexit = False
    if (torch := imported_torch()) is None:
        return ticket
    with torch.inference_mode(False):
        return torch.from_numpy(ticket)


def redeem(ticket: Any) -> Any:
    if (plan := _plans.get(ticket.item())) is None:
        raise ReferenceError("the page plan of this call no longer exists; keep it until the backward pass has run")
    return plan
