"""Replaces what asv's page loads from CDNs with copies that npm installs."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from warpmark_bench.project import ProjectError
from warpmark_bench.site.asv_pages import unknown_release

PACKAGES = (
    "blueimp-md5@2.19.0",
    "bootstrap@3.1.1",
    "flot@0.8.3",
    "flot-orderbars@1.0.0",
    "jquery@3.3.1",
    "stupid-table-plugin@1.1.3",
)
# By the file's name on the CDN.
_INSTALLED_AS = {
    "bootstrap.min.css": "bootstrap/dist/css/bootstrap.min.css",
    "bootstrap.min.js": "bootstrap/dist/js/bootstrap.min.js",
    "jquery-3.3.1.min.js": "jquery/dist/jquery.min.js",
    "jquery.flot.categories.min.js": "flot/jquery.flot.categories.js",
    "jquery.flot.min.js": "flot/jquery.flot.js",
    "jquery.flot.orderBars.js": "flot-orderbars/js/jquery.flot.orderBars.js",
    "jquery.flot.selection.min.js": "flot/jquery.flot.selection.js",
    "jquery.flot.time.min.js": "flot/jquery.flot.time.js",
    "md5.min.js": "blueimp-md5/js/md5.min.js",
    "stupidtable.min.js": "stupid-table-plugin/stupidtable.min.js",
}
# The hashes go too: they are those of the CDNs' builds, and a file beside the page needs none.
_REMOTE_FILE = re.compile(r'"https://[^"]*/([^"/]+)" integrity="[^"]*" crossorigin="anonymous"')


def copy_scripts_in(pages: Path) -> None:
    page = pages / "index.html"
    text = page.read_text("utf-8")
    if set(_REMOTE_FILE.findall(text)) != set(_INSTALLED_AS):
        raise unknown_release(page)
    (pages / "vendor").mkdir()
    with tempfile.TemporaryDirectory() as prefix:
        _install(prefix)
        for name, installed in _INSTALLED_AS.items():
            shutil.copyfile(Path(prefix, "node_modules", installed), pages / "vendor" / name)
    page.write_text(_REMOTE_FILE.sub(r'"vendor/\1"', text), "utf-8")


def _install(prefix: str) -> None:
    options = ("--prefix", prefix, "--ignore-scripts", "--prefer-offline", "--no-audit", "--no-fund")
    try:
        subprocess.run(["npm", "install", *options, *PACKAGES], capture_output=True, text=True, check=True)
    except FileNotFoundError as error:
        raise ProjectError("--offline takes asv's scripts from npm, which is not installed") from error
    except subprocess.CalledProcessError as error:
        raise ProjectError(f"npm could not install asv's scripts:\n{error.stderr.strip()}") from error
