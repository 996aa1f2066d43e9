"""`warpmark init`."""

import os
from pathlib import Path

from warpmark_bench import project, scaffold
from warpmark_bench.commands.common import clear_errors


def init() -> None:
    """Set tracking up in this git repository: asv's configuration, an example and a workflow. Overwrites nothing."""
    with clear_errors(OSError):
        root = Path(project.git("rev-parse", "--show-toplevel"))
        for name, text in scaffold.contents(root).items():
            path = root / name
            if os.path.lexists(path):
                print(f"kept  {name}")
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text)
                print(f"wrote {name}")
    print("Put your kernel in example.py and commit. Then `warpmark history` records it, and `warpmark check` judges.")
