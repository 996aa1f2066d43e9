"""The public elementwise functions.

Each takes float32, float16 or bfloat16 arrays of one type, computes in float32 and keeps NaN. `out` may be an input.
"""

from warpmark.elementwise.planning import plan_map
from warpmark.runtime.arrays import Array
from warpmark.runtime.checks import output_buffer
from warpmark.runtime.operation import Operation

_ONE, _TWO = ("x",), ("x", "y")
_unary, _binary = (
    Operation(names, ("out",), plan_map, in_place=[("out", name) for name in names]) for names in (_ONE, _TWO)
)


def tanh(x: Array, *, out: Array = None) -> Array:
    """The hyperbolic tangent of each element. `out` may be `x`."""
    return _unary((x, output_buffer(out)), ("Tanh", _ONE))[0]


def relu(x: Array, *, out: Array = None) -> Array:
    """max(x, 0), and NaN for NaN. `out` may be `x`."""
    return _unary((x, output_buffer(out)), ("Relu", _ONE))[0]


def gelu(x: Array, *, out: Array = None) -> Array:
    """x (1 + erf(x / sqrt(2))) / 2. `out` may be `x`."""
    return _unary((x, output_buffer(out)), ("Gelu", _ONE))[0]


def add(x: Array, y: Array, *, out: Array = None) -> Array:
    """x + y, broadcast as NumPy does. `out` may be either input."""
    return _binary((x, y, output_buffer(out)), ("Add", _TWO))[0]


def multiply(x: Array, y: Array, *, out: Array = None) -> Array:
    """x * y, broadcast as NumPy does. `out` may be either input."""
    return _binary((x, y, output_buffer(out)), ("Multiply", _TWO))[0]
