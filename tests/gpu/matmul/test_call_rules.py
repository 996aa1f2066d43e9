import warpmark as wm
from tests.gpu.call_rules import CallRules
from tests.gpu.calls import each, on_both_paths
from tests.gpu.matmul.products import COLUMNS, DEPTH, ROWS, operands
from tests.gpu.single_arrays import normal

pytestmark = on_both_paths


@each(
    "problem",
    {
        "float32": ("float32", (ROWS, DEPTH, COLUMNS)),
        "bfloat16": ("bfloat16", (ROWS, DEPTH, COLUMNS)),
        "packed": ("float32", (701, 515, 603)),
        "long_sum": ("float32", (24, 1 << 14, 40)),
    },
)
class TestMatmul(CallRules):
    def inputs(self, problem, seed=0):
        dtype, sizes = problem
        a, b = operands(dtype, sizes, seed=seed)
        if seed == 2:  # a graph must not keep what it learnt of its first inputs' range
            a[..., 0] *= a.dtype.type(1e25)
        return {"a": a, "b": b, "bias": normal(sizes[2:], dtype, seed)}

    def call(self, arrays):
        return {"c": wm.matmul(arrays["a"], arrays["b"], epilogue=["relu", arrays["bias"], "gelu"])}
