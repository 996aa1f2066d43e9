"""`python -m warpmark_bench` is the `warpmark` command, for a source tree that is not installed."""

from warpmark_bench.cli import app

app(prog_name="warpmark")
