"""The checkout that a command is run in."""

import subprocess
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

CONFIG_NAME = "asv.conf.json"
SHALLOW = "this clone is shallow, which hides commits: run `git fetch --unshallow`, or check out with fetch-depth 0"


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


def load_config(root: Path) -> Any:
    from asv.config import Config
    from asv.util import UserError

    try:
        return Config.load(str(root / CONFIG_NAME))
    except (UserError, ValueError) as error:
        raise ProjectError(f"{root / CONFIG_NAME} is not a valid asv configuration: {error}") from error


def git(*arguments: str, cwd: Path | None = None, stdin: str = "") -> str:
    try:
        done = subprocess.run(
            ["git", *arguments], cwd=cwd, input=stdin, capture_output=True, encoding="utf-8", errors="replace"
        )
    except FileNotFoundError as error:
        raise ProjectError("git is not installed") from error
    if done.returncode:
        raise ProjectError(f"git {' '.join(arguments)} failed: {done.stderr.strip()}")
    return done.stdout.strip()


def subjects(root: Path, tips: Iterable[str]) -> dict[str, str]:
    """The subject of each of these commits that the clone has, and of its ancestors. Parents come first."""
    options = ("--date-order", "--reverse", "--no-commit-header", "--format=%H %s", "--ignore-missing", "--stdin")
    lines = git("rev-list", *options, cwd=root, stdin="".join(f"{tip}\n" for tip in tips)).split("\n")
    return {commit: subject for commit, _, subject in (line.partition(" ") for line in lines if line)}


def resolve(root: Path, name: str) -> str:
    try:
        return git("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}", cwd=root)
    except ProjectError as error:
        raise ProjectError(f"this clone has no commit {name!r} ({error})") from error


def is_shallow(root: Path) -> bool:
    return git("rev-parse", "--is-shallow-repository", cwd=root) == "true"


def require_history(root: Path) -> None:
    if is_shallow(root):
        raise ProjectError(SHALLOW)


def read_pyproject(root: Path) -> dict[str, Any]:
    path = root / "pyproject.toml"
    try:
        return tomllib.loads(path.read_text("utf-8-sig")) if path.exists() else {}
    except ValueError as error:
        raise ProjectError(f"{path} is not valid TOML in UTF-8: {error}") from error
