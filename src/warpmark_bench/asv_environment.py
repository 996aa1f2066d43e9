"""An asv plugin: the "shared" environment type, in which only the project is installed for each commit.

Everything else comes from the Python that runs asv. So no commit downloads CuPy and the CUDA wheels again, a node
with no network can measure a range, and all commits see one compiler. Modules are looked up in `{env_dir}/site`,
where the install command puts the commit, then in the configuration's `checkout_paths`, then in that Python.
"""

import os
import sys
from pathlib import Path
from typing import Any

from asv import environment, util


class SharedEnvironment(environment.Environment):  # type: ignore[misc]
    tool_name = "shared"
    matches_python_fallback = False

    def __init__(self, conf: Any, python: str, requirements: Any, tagged_env_vars: Any) -> None:
        if not self.matches(python):
            raise environment.EnvironmentUnavailable(f"a shared environment has asv's own Python, not Python {python}")
        self._requirements = requirements  # the base class reads this before it sets it
        super().__init__(conf, python, requirements, tagged_env_vars)
        paths = [Path(self._path, "site"), *getattr(conf, "checkout_paths", [])]
        paths += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        self._module_path = os.pathsep.join(os.path.abspath(path) for path in paths)

    @classmethod
    def matches(cls, python: str) -> bool:
        return python == f"{sys.version_info.major}.{sys.version_info.minor}"

    def check_presence(self) -> bool:
        return os.path.isdir(self._path)

    def find_executable(self, executable: str) -> str:
        return sys.executable if executable == "python" else str(util.which(executable))

    def run(self, args: list[str], env: dict[str, str] | None = None, **options: Any) -> Any:
        # asv's runner drops PYTHONPATH unless ASV_PYTHONPATH is set; the processes that it starts read only the former.
        paths = {"PYTHONPATH": self._module_path, "ASV_PYTHONPATH": self._module_path}
        variables = {**(env or os.environ), **self._global_env_vars, **paths}
        return util.check_output([sys.executable, *args], env=variables, **options)

    def _setup(self) -> None:
        os.makedirs(self._path)
