"""A process that can be replaced. A kernel's fault ruins its CUDA context for good, and a hung one never returns."""

import multiprocessing
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

Result = TypeVar("Result")


class CrashError(Exception):
    """The work raised, killed its process or ran out of time."""


class Worker:
    """After an exception the process stays, with all that it has loaded, if `check_health` still passes in it."""

    def __init__(self, check_health: Callable[[], None]) -> None:
        self._check_health = check_health
        self._process: Any = None

    def run(self, seconds: float, function: Callable[..., Result], *arguments: Any) -> Result:
        if self._process is None:
            context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
            self._pipe, other_end = context.Pipe()
            self._process = context.Process(target=_serve, args=(other_end, self._check_health))
            self._process.start()
            other_end.close()
        result: Result
        try:
            self._pipe.send((function, arguments))
            if not self._pipe.poll(seconds):
                self.close()
                raise CrashError(f"no result after {seconds:g} s")
            result, failure, is_healthy = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(1)
            status = self._process.exitcode
            self.close()
            raise CrashError(f"its process ended with status {status}") from None
        if not is_healthy:
            self.close()
        if failure:
            raise CrashError(failure)
        return result

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None


def _serve(pipe: Connection, check_health: Callable[[], None]) -> None:
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            function, arguments = pipe.recv()
            try:
                reply: tuple[object, str | None, bool] = function(*arguments), None, True
            except Exception:
                reply = None, traceback.format_exc().strip(), False
            if reply[1]:
                with suppress(Exception):
                    check_health()
                    reply = None, reply[1], True
            pipe.send(reply)
