"""`warpmark show`."""

from warpmark_bench import display, project, recorded, report
from warpmark_bench.commands.common import AsJson, clear_errors


def show(as_json: AsJson = False) -> None:
    """Print the newest recorded times for each GPU model. Needs no GPU."""
    with clear_errors():
        rows = recorded.newest_times(project.require_root())
    if as_json:
        print(report.to_json(rows))
    else:
        display.print_recorded(display.new_console(), rows)
