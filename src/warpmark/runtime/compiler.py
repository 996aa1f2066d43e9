"""Compiles kernels with NVRTC, which needs no GPU, and keeps the results on disk."""

import hashlib
import io
import json
import os
import re
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from cuda.core import Program, ProgramOptions
from cuda.core.utils import make_program_cache_key

from warpmark.runtime import disk_cache
from warpmark.runtime.device import Gpu

SOURCE_ROOT = Path(__file__).parent.parent

_compiled: list[str] = []


class Kernel(NamedTuple):
    """One variant of the template in `<family>/kernels/<name>.cuh`.

    In `config`, a string names a type, and anything else is a constant.
    """

    family: str
    name: str
    threads: int
    shared_bytes: int
    config: tuple[tuple[str, str | int], ...]
    uses_tensor_cores: bool = False
    resident_blocks: int = 1  # that a multiprocessor's registers must hold
    all_aligned: bool = False  # every tiled matrix suits TMA, so the code for other layouts is left out
    cluster_blocks: int = 1

    def source(self, gpu: Gpu) -> str:
        members = "".join(
            f"  using {name} = {value};\n"
            if isinstance(value, str)
            else f"  static constexpr {type(value).__name__} {name} = {int(value)};\n"
            for name, value in (*self.config, ("kSharedBytes", self.shared_bytes))
        )
        cluster = f" __cluster_dims__({self.cluster_blocks})" if self.cluster_blocks > 1 else ""
        return (
            f"#define HOPPER {int(gpu.is_hopper)}\n"
            f"#define ALL_ALIGNED {int(self.all_aligned)}\n"
            f'#include "{self.family}/kernels/{self.name}.cuh"\n'
            f"struct Config {{\n{members}}};\n"
            f"using Kernel = {self.name.title().replace('_', '')}<Config>;\n"
            f"static_assert(Kernel::kThreads == {self.threads});\n"
            f'extern "C" __global__ void __launch_bounds__({self.threads}, {self.resident_blocks}){cluster}\n'
            f"{self.name}(const __grid_constant__ Kernel::Params params) {{ Kernel::run(params); }}\n"
        )


def template_config(**fields: str | int) -> tuple[tuple[str, str | int], ...]:
    """Names constants as the kernels do: `key_stages` becomes `kKeyStages`, and the type `element` `Element`."""
    return tuple(
        ("k" * isinstance(value, int) + name.title().replace("_", ""), value) for name, value in fields.items()
    )


class Binary(NamedTuple):
    cubin: bytes
    log: str
    compile_seconds: float

    @property
    def registers(self) -> int:
        return self._logged(r"Used (\d+) registers")

    @property
    def spill_bytes(self) -> int:
        return self._logged(r"(\d+) bytes spill stores")

    def _logged(self, pattern: str) -> int:
        return max(map(int, re.findall(pattern, self.log)))


def compile_count() -> int:
    """How often this process has run NVRTC."""
    return len(_compiled)


def _read_headers_digest(root: Path) -> bytes:
    digest = hashlib.sha256()
    for header in sorted(root.rglob("*.cuh")):
        digest.update(header.relative_to(root).as_posix().encode() + b"\0" + header.read_bytes())
    return digest.digest()


headers_digest = cache(_read_headers_digest)


def _options(gpu: Gpu, **more: str) -> ProgramOptions:
    # NVRTC's own cache would drop the log, and with it the registers and spills.
    return ProgramOptions(arch=gpu.arch, std="c++17", ptxas_options="-v", no_cache=True, **more)


@cache
def _key_of_source(source: str, gpu: Gpu, digest: bytes) -> bytes:
    key: bytes = make_program_cache_key(
        code=source, code_type="c++", options=_options(gpu), target_type="cubin", extra_digest=digest
    )
    return key


def cache_key(kernel: Kernel, gpu: Gpu) -> bytes:
    """It leaves the headers' folder out, so that two installs of one version share their entries."""
    return _key_of_source(kernel.source(gpu), gpu, headers_digest(SOURCE_ROOT))


def compile_kernel(kernel: Kernel, gpu: Gpu) -> Binary:
    key = cache_key(kernel, gpu)
    if entry := disk_cache.read(key):
        notes, _, cubin = entry.partition(b"\n")
        return Binary(cubin, *json.loads(notes))
    log, start = io.StringIO(), time.perf_counter()
    program = Program(kernel.source(gpu), "c++", _options(gpu, include_path=str(SOURCE_ROOT)))
    binary = Binary(bytes(program.compile("cubin", logs=log).code), log.getvalue(), time.perf_counter() - start)
    _compiled.append(kernel.name)
    with suppress(OSError):
        # A header edited since the key's digest was taken would file new code under the old key.
        if _read_headers_digest(SOURCE_ROOT) == headers_digest(SOURCE_ROOT):
            disk_cache.write(key, json.dumps(binary[1:]).encode() + b"\n" + binary.cubin)
    return binary


def compile_kernels(kernels: Iterable[Kernel], gpu: Gpu) -> dict[Kernel, Binary]:
    """Compiles side by side."""
    distinct, compile_one = list(dict.fromkeys(kernels)), partial(compile_kernel, gpu=gpu)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        try:
            binaries = pool.map(compile_one, distinct)
        except RuntimeError:  # pools take no work once the main thread has ended, though other threads go on
            binaries = map(compile_one, distinct)
        return dict(zip(distinct, binaries, strict=True))
