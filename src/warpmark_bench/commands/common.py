"""What the commands share: options, notes and errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NoReturn

import typer

import warpmark as wm
from warpmark_bench import gpu, project

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
RequireGpu = Annotated[bool, typer.Option("--require-gpu", help="Fail if there is no usable GPU.")]
Wheels = Annotated[
    Path | None, typer.Option(exists=True, file_okay=False, help="Build from these wheels, with no network.")
]
Bench = Annotated[
    list[str] | None, typer.Option(metavar="REGEX", help="Only the series that match, as in asv. May be repeated.")
]


def find_gpu(required: bool, instead: str) -> gpu.Identity | None:
    try:
        wm.require_device()
    except wm.NoDeviceError as error:
        if required:
            fail(str(error))
        note(f"{error}\n{instead}")
        return None
    return gpu.identity()


@contextmanager
def clear_errors(*others: type[Exception]) -> Iterator[None]:
    """Ends the command with the message, and no traceback, for errors that the user can put right."""
    expected: tuple[type[Exception], ...] = (project.ProjectError, *others)
    try:
        yield
    except expected as error:
        fail(str(error))


def note(message: str) -> None:
    typer.echo(message, err=True)


def fail(message: str, status: int = 2) -> NoReturn:
    note(f"Error: {message}")
    raise typer.Exit(status)
