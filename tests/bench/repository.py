"""A scratch git repository, in which the tests run real commands."""

import os
import subprocess
import sys

from warpmark_bench import recorded

WARPMARK = [sys.executable, "-m", "warpmark_bench"]
# asv would write its list of machines to the home folder. Moving HOME would also move the warm kernel cache.
PLAIN_ASV = """
import asv.machine, asv.main
asv.machine.MachineCollection.get_machine_file_path = lambda: "machines.json"
asv.main.main()
"""


class Repository:
    def __init__(self, path):
        self.path = path
        self.git("init", "--initial-branch=main")

    def git(self, *arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=self.path, text=True).strip()

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text)

    def commit(self, subject="Change"):
        self.git("add", ".")
        self.git("commit", "--allow-empty", f"--message={subject}")
        return self.git("rev-parse", "HEAD")

    def run(self, *command, status=0, **variables):
        done = subprocess.run(command, cwd=self.path, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def series(self):
        runs = [run for runs in recorded.load(self.path).machines.values() for run in runs]
        return {run.commit: {name: result.values for name, result in run.results.items()} for run in runs}
