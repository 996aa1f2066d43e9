"""`warpmark kernels`."""

from dataclasses import asdict
from typing import Annotated

import typer

from warpmark import catalog
from warpmark_bench import display, report
from warpmark_bench.commands.common import AsJson, fail
from warpmark_bench.report import Json

TUNED_ARCHITECTURE = "sm_90a"


def kernels(
    arch: Annotated[str, typer.Option(help=f"One of {', '.join(catalog.ARCHITECTURES)}.")] = TUNED_ARCHITECTURE,
    as_json: AsJson = False,
) -> None:
    """Compile every kernel and list its registers, spills, shared memory and compile time. Needs no GPU."""
    if arch not in catalog.ARCHITECTURES:
        fail(f"--arch is {arch!r}, but must be one of {', '.join(catalog.ARCHITECTURES)}")
    resources = compile_kernels(arch)
    if as_json:
        print(report.to_json(resources))
    else:
        display.new_console().print(display.kernels_table(resources, arch))


def compile_kernels(arch: str) -> list[Json]:
    with display.new_console(stderr=True).status(f"Compiling for {arch}"):
        return [asdict(kernel) for kernel in catalog.kernel_resources(arch)]
