"""`warpmark upload`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from warpmark_bench.commands.common import clear_errors, fail, note
from warpmark_bench.upload import TOKEN_VARIABLE, UploadError, new_request, send


def upload(
    report: Annotated[Path, typer.Argument(metavar="REPORT", help="A report.json of `bench --output-dir`.")],
    url: Annotated[str, typer.Option("--url", metavar="URL", help="Where to post it.")],
    retries: Annotated[int, typer.Option(min=0, max=10, help="More attempts after a failure that may pass.")] = 3,
    timeout: Annotated[float, typer.Option(min=0.1, max=3600, help="Seconds for each attempt.")] = 15,
    allow_http: Annotated[bool, typer.Option("--allow-http", help="Send unencrypted to another host.")] = False,
) -> None:
    """Post a saved report, with the bearer token in WARPMARK_TOKEN. Exits 1 if the server does not accept it."""
    with clear_errors(ValueError, OSError):
        request = new_request(report, url, os.environ.get(TOKEN_VARIABLE, ""), allow_http)
    try:
        status = send(request, retries, timeout, note)
    except UploadError as error:
        fail(f"{error}. {report} is unchanged, and can be uploaded again.", status=1)
    print(f"Uploaded {report}: the server answered {status}.")
