"""Whatever state the disk cache is in, the right kernel comes back."""

import os
import pwd
import subprocess
import sys
import tempfile

import pytest

from warpmark.runtime import compiler
from warpmark.runtime.compiler import Kernel, compile_count, compile_kernel, headers_digest
from warpmark.runtime.device import Gpu

GPU = Gpu("sm_80", 1)
KERNEL = Kernel("toy", "fill", 32, 0, (("kValue", 7),))
HEADER = """
template <class Config> struct Fill {
  static constexpr int kThreads = 32;
  struct Params { int* target; };
  static __device__ void run(const Params& p) { *p.target = Config::kValue + OFFSET; }
};
"""
CHILD = f"""
import hashlib, pathlib, sys, threading
from warpmark.runtime import compiler
from warpmark.runtime.compiler import Gpu, Kernel
compiler.SOURCE_ROOT = pathlib.Path(sys.argv[1])

def report():
    [binary] = compiler.compile_kernels([{KERNEL!r}], {GPU!r}).values()
    print(compiler.compile_count(), hashlib.sha256(binary.cubin).hexdigest())
"""


def write_header(offset):
    header = compiler.SOURCE_ROOT / "toy" / "kernels" / "fill.cuh"
    header.parent.mkdir(parents=True, exist_ok=True)
    header.write_text(HEADER.replace("OFFSET", str(offset)))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "SOURCE_ROOT", tmp_path / "source")
    monkeypatch.setenv("WARPMARK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    write_header(0)
    return tmp_path / "cache"


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def fetch(kernel=KERNEL, gpu=GPU):
    """The code, and whether NVRTC had to run for it."""
    before = compile_count()
    return compile_kernel(kernel, gpu).cubin, compile_count() > before


def start_child(statement):
    command = [sys.executable, "-c", CHILD + statement, str(compiler.SOURCE_ROOT)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def report_of(child):
    compiles, digest = child.communicate(timeout=300)[0].split()
    return int(compiles), digest


def test_entry_keeps_the_code_and_its_resources():
    compiled, count = compile_kernel(KERNEL, GPU), compile_count()
    assert compile_kernel(KERNEL, GPU) == compiled
    assert compile_count() == count
    assert compiled.registers > compiled.spill_bytes == 0


def test_variants_and_architectures_have_their_own_entries():
    fetched = [fetch(), fetch(KERNEL._replace(config=(("kValue", 8),))), fetch(gpu=Gpu("sm_90a", 1))]
    assert len({cubin for cubin, _ in fetched}) == 3


def test_eight_processes_starting_cold_at_once(cache):
    children = [start_child("print(flush=True); input(); report()") for _ in range(8)]
    for child in children:
        child.stdout.readline()
    for child in children:
        print(file=child.stdin, flush=True)
    [digest] = {report_of(child)[1] for child in children}
    assert len(files_in(cache)) == 1
    assert report_of(start_child("report()")) == (0, digest)


@pytest.mark.parametrize(
    "damage",
    [lambda entry: b"", lambda entry: entry[:10], lambda entry: entry[:-1], lambda entry: entry[:-9] + b"overwrite"],
    ids=["empty", "cut_in_checksum", "cut_in_code", "overwritten"],
)
def test_damaged_entry_is_replaced(cache, damage):
    cubin, _ = fetch()
    [entry] = files_in(cache)
    entry.write_bytes(damage(entry.read_bytes()))
    assert [fetch(), fetch()] == [(cubin, True), (cubin, False)]


def test_edited_header_is_compiled_by_the_next_process():
    original, _ = fetch()
    write_header(1)
    headers_digest.cache_clear()
    edited, compiled = fetch()
    assert compiled and edited != original


def test_header_edited_under_a_running_process_spoils_no_entry():
    headers_digest(compiler.SOURCE_ROOT)
    write_header(1)
    edited, _ = fetch()
    write_header(0)
    assert fetch()[0] != edited


def test_two_installs_of_one_version_share_entries(tmp_path, monkeypatch):
    cubin, _ = fetch()
    monkeypatch.setattr(compiler, "SOURCE_ROOT", tmp_path / "elsewhere")
    write_header(0)
    assert fetch() == (cubin, False)


@pytest.mark.parametrize(("variable", "folder"), [("HOME", ".cache/warpmark"), ("XDG_CACHE_HOME", "warpmark")])
def test_default_folder(variable, folder, tmp_path, monkeypatch):
    monkeypatch.delenv("WARPMARK_CACHE_DIR")
    monkeypatch.setenv(variable, str(tmp_path))
    fetch()
    assert len(files_in(tmp_path / folder)) == 1


def test_home_that_cannot_hold_a_folder(tmp_path, monkeypatch):
    cubin, _ = fetch()
    (tmp_path / "home").touch()
    monkeypatch.delenv("WARPMARK_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert fetch() == (cubin, True)


def test_read_only_cache_serves_what_it_has_and_compiles_the_rest(cache, monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError

    cubin, _ = fetch()
    # File modes would not stop root.
    monkeypatch.setattr(tempfile, "mkstemp", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert fetch() == (cubin, False)
    assert fetch(gpu=Gpu("sm_89", 1))[1]
    assert len(files_in(cache)) == 1


def test_user_without_a_home_gets_no_cache_in_the_working_folder(cache, monkeypatch):
    cache.mkdir()
    monkeypatch.chdir(cache)
    monkeypatch.delenv("WARPMARK_CACHE_DIR")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert fetch()[1]
    assert list(cache.iterdir()) == []


def test_thread_that_outlives_the_main_thread_can_compile():
    child = start_child("threading.Thread(target=lambda: (threading.main_thread().join(), report())).start()")
    assert report_of(child)[0] == 1
