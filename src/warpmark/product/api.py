"""The public function of the matrix product."""

from collections.abc import Sequence
from functools import cache

from warpmark.product.planning import plan_product
from warpmark.product.problem import addend_name, checked_steps
from warpmark.runtime.arrays import Array
from warpmark.runtime.checks import output_buffer
from warpmark.runtime.operation import Operation


@cache
def _operation(steps: tuple[str | None, ...]) -> Operation:
    addends = [addend_name(at) for at, step in enumerate(steps) if step is None]
    return Operation(("a", "b", *addends), ("out",), plan_product)


def matmul(
    a: Array, b: Array, *, epilogue: Sequence[str | Array] = (), precision: str = "full", out: Array = None
) -> Array:
    """a @ b, followed by the epilogue's steps with no further pass over the result.

    Args:
        a: [...,M,K], float32, float16 or bfloat16.
        b: [...,K,N], of the same type. The leading dimensions broadcast as NumPy's do.
        epilogue: steps that run in order on the float32 sums: "relu", "gelu", "tanh", or an array of the same type
            to add, which broadcasts to the result's shape.
        precision: "tf32" lets float32 operands be rounded to 11 bits, for speed.
        out: a buffer for the result.

    Returns:
        [...,M,N], of the inputs' type.
    """
    steps = checked_steps(epilogue, precision)
    addends = [step for step in epilogue if not isinstance(step, str)]
    return _operation(steps)((a, b, *addends, output_buffer(out)), (steps, precision))[0]
