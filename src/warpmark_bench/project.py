"""The checkout that a command is run in."""

import subprocess
from pathlib import Path

CONFIG_NAME = "asv.conf.json"


class ProjectError(Exception):
    """Something in the checkout, or asked of it, is wrong. The message says what."""


def find_root() -> Path | None:
    """The nearest folder, from the current one up, that has an asv configuration."""
    here = Path.cwd()
    return next((folder for folder in (here, *here.parents) if (folder / CONFIG_NAME).is_file()), None)


def require_root() -> Path:
    if root := find_root():
        return root
    raise ProjectError(f"there is no {CONFIG_NAME} in {Path.cwd()} or above it: run this in a checkout")


def git(*arguments: str) -> str:
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, text=True)
    except FileNotFoundError as error:
        raise ProjectError("git is not installed") from error
    if done.returncode:
        raise ProjectError(f"git {' '.join(arguments)} failed: {done.stderr.strip()}")
    return done.stdout.strip()
