"""Turns the CUDA driver's status codes into exceptions."""

from typing import Any

from cuda.bindings import driver


class CudaError(RuntimeError):
    """A call to the CUDA driver failed."""


def checked(reply: tuple[Any, ...]) -> Any:
    """Returns the first value of a driver call, if it has one."""
    status = reply[0]
    if status:
        raise CudaError(f"{status.name}: {driver.cuGetErrorString(status)[1].decode()}")
    return reply[1] if len(reply) > 1 else None
