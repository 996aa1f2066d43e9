"""Threads that share a transfer's pieces. One core copies host memory far more slowly than the GPU's bus carries it."""

import os
import threading
from collections.abc import Callable, Sequence
from functools import cache
from queue import SimpleQueue
from typing import Any

from cuda.bindings import driver

from warpmark.runtime.driver import checked

MOST_THREADS = 12  # more lose as much time waiting for the GIL as they gain

_Replies = SimpleQueue[Exception | None]
_Jobs = SimpleQueue[tuple[Callable[[], None], Any, _Replies]]


def side_by_side(copy: Callable[..., None], pieces: Sequence[tuple[Any, ...]]) -> None:
    """Runs `copy(*piece)` for every piece, on this thread and on helpers that have its context current."""
    remaining, replies = iter(pieces), _Replies()

    def work() -> None:
        for piece in remaining:
            copy(*piece)

    if len(pieces) == 1:
        work()
        return
    (jobs, helpers), context = _helpers(), checked(driver.cuCtxGetCurrent())
    helpers = min(helpers, len(pieces) - 1)
    for _ in range(helpers):
        jobs.put((work, context, replies))
    try:
        work()
    finally:  # after Ctrl-C too, or the helpers would write to memory that has been reused
        errors = [replies.get() for _ in range(helpers)]
    for error in filter(None, errors):
        raise error


@cache
def _helpers() -> tuple[_Jobs, int]:
    # Not an executor, which is slower to hand work over and takes none once the main thread has ended.
    jobs, count = _Jobs(), min(MOST_THREADS, len(os.sched_getaffinity(0))) - 1
    for _ in range(count):
        threading.Thread(target=_serve, args=(jobs,), name="warpmark-copier", daemon=True).start()
    return jobs, count


def _serve(jobs: _Jobs) -> None:
    while True:
        work, context, replies = jobs.get()
        reply = None
        try:
            checked(driver.cuCtxSetCurrent(context))
            work()
        except Exception as error:
            reply = error
        del work  # an idle thread must keep no array alive
        replies.put(reply)
