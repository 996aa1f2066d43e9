"""The `warpmark` command."""

from importlib import import_module

import typer

# Each is a module of `commands`, with a function of the same name.
COMMANDS = (
    "bench",
    "kernels",
    "history",
    "show",
    "check",
    "init",
    "site",
    "chart",
    "upload",
)

app = typer.Typer(
    help="Measure warpmark's CUDA kernels, and track their speed and gradient error for every commit.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for name in COMMANDS:
    app.command()(getattr(import_module(f"warpmark_bench.commands.{name}"), name))
