"""Compiles the kernels that a product's tuning chooses from. A call would go on to time them."""

from collections.abc import Sequence

from warpmark.product.planning import plan_product
from warpmark.product.problem import addend_name, checked_steps
from warpmark.runtime.autotune import plans_of
from warpmark.runtime.compiler import compile_kernels
from warpmark.runtime.device import open_device
from warpmark.runtime.operation import view_and_device
from warpmark_bench.arrays import Array


def compile_product(a: Array, b: Array, epilogue: Sequence[str | Array], precision: str) -> None:
    steps = checked_steps(epilogue, precision)
    arrays = {"a": a, "b": b} | {addend_name(at): epilogue[at] for at, step in enumerate(steps) if step is None}
    views = {name: view_and_device(name, array)[0] for name, array in arrays.items()}
    gpu = open_device(view_and_device("a", a)[1]).gpu
    plans = plans_of(plan_product(gpu, views, steps, precision))
    compile_kernels((launch.kernel for plan in plans for launch in plan.launches), gpu)
