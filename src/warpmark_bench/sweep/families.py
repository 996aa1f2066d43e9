"""What is plausible in each family. A function gives None for a draw that is too large, and is then asked again.

What must be covered is dealt, and stays the same from one try to the next. Changing anything here changes what a seed
means.
"""

from collections.abc import Callable, Mapping
from math import prod
from typing import Any

from warpmark_bench.arrays import LAYOUTS
from warpmark_bench.sweep.dice import Dice
from warpmark_bench.workload import Workload
from warpmark_bench.workloads.attention import DenseCase
from warpmark_bench.workloads.elementwise import ElementwiseCase
from warpmark_bench.workloads.matmul import MatmulCase
from warpmark_bench.workloads.paged import PagedCase
from warpmark_bench.workloads.recurrent import RecurrentCase
from warpmark_bench.workloads.recurrent_reference import CHUNK_LENGTH
from warpmark_bench.workloads.softmax_case import TRAINING_PASSES
from warpmark_bench.workloads.transfer import TransferCase

# In float64 this is 2 GiB. A reference or a peer holds a fixed number of such arrays.
MOST_ELEMENTS = 1 << 28
MOST_FLOPS = 1 << 40  # of the forward pass, as 16-bit work: a few milliseconds
MOST_SCORES = 1 << 31  # which set the time of a softmax reference

_TYPES = ("bfloat16", "bfloat16", "float16", "float32", "float32")
_LAYOUTS = ("contiguous", *LAYOUTS)
_HEAD_SIZES = (32, 40, 64, 64, 72, 80, 96, 128, 128, 128, 192, 256, 512)
_HEADS = (1, 2, 4, 6, 8, 12, 16, 20, 24, 28, 32, 40, 64)
_LENGTHS = ((16, 128), (128, 1024), (512, 4096), (1024, 8192), (8192, 65536))
_PAGE_SIZES = (1, 2, 4, 8, 16, 16, 32, 48, 64, 128, 256)
_STATES = (
    *((size, size) for size in (16, 32, 40, 64, 80, 96, 128, 256)),
    *((64, 128), (72, 144), (192, 128), (256, 512), (1024, 64), (8192, 256), (32768, 256)),
)
_PRODUCT_SIZES = {  # the ranges of the batch, M, K and N
    "tiny": ((1, 1), (4, 128), (8, 128), (8, 128)),
    "medium": ((1, 1), (128, 2048), (128, 2048), (128, 2048)),
    "large": ((1, 1), (2048, 16384), (1024, 8192), (2048, 16384)),
    "few rows": ((1, 1), (1, 64), (1024, 16384), (1024, 32768)),
    "few columns": ((1, 1), (2048, 262144), (256, 8192), (1, 64)),
    "shallow": ((1, 1), (1024, 32768), (8, 64), (1024, 8192)),
    "deep": ((1, 1), (16, 256), (16384, 524288), (16, 256)),
    "batched": ((2, 1024), (16, 1024), (16, 1024), (16, 1024)),
}


def _recurrent(dice: Dice, name: str) -> Workload | None:
    key_width, value_width = dice.deal("state", _STATES)
    length = 1 if dice.deal("step", (True, *7 * (False,))) else _length(dice)
    batch, heads = dice.size(1, 64), dice.pick(_HEADS)
    case = RecurrentCase(
        *("recurrent", name, dice.deal("type", _TYPES), False),
        *(batch, heads, dice.pick((1, heads)), length, key_width, value_width),
        has_state_and_decay=length == 1 or dice.deal("has state", (True, True, False)),
        passes=TRAINING_PASSES[: 1 if length == 1 else 2],
        layout=dice.deal("layout", _LAYOUTS),
    )
    state, scores = batch * heads * key_width * value_width, batch * heads * length**2
    held_by_reference = state * (8 + length // CHUNK_LENGTH) + 8 * batch * heads * min(length, CHUNK_LENGTH) ** 2
    # The quadratic peer runs up to 2**30 scores, and holds many copies of them.
    suits_peer = scores > 1 << 30 or (scores <= MOST_ELEMENTS and scores * key_width <= MOST_FLOPS // 2)
    # Sums of this many products pass float16's range.
    overflows = case.dtype == "float16" and not case.has_state_and_decay and heads * length * key_width > 1 << 27
    fits = held_by_reference <= 4 * MOST_ELEMENTS and suits_peer and not overflows
    return case if fits and _fits(case, case.input_shapes) else None


def _attention(dice: Dice, name: str) -> Workload | None:
    length, batch = _length(dice), dice.size(1, 64)
    kind = dice.deal("kind", ("causal", "causal", "full", "padded", "chunk", "cross", "decode"))
    rows = {"chunk": dice.size(2, length), "cross": dice.size(16, 4096), "decode": 1}.get(kind, length)
    batch = max(batch, 2) if kind == "padded" else batch
    case = DenseCase(
        *("attention", name, dice.deal("type", _TYPES), False),
        **_heads(dice),
        batch=batch,
        length=length,
        rows=rows,
        key_ends=(length, *(dice.size(length // 8, length) for _ in range(batch - 1))) if kind == "padded" else (),
        causal=kind in ("causal", "chunk") or (kind == "padded" and dice.pick((False, True))),
        passes=TRAINING_PASSES[: 1 if kind == "decode" else 2],
        layout=dice.deal("layout", _LAYOUTS),
    )
    # Some peers repeat the keys for each head, and some hold a mask.
    held_by_peers = batch * length * max(case.heads * case.width, rows * (kind in ("padded", "chunk")))
    fits = held_by_peers <= 2 * MOST_ELEMENTS and batch * case.heads * rows * length <= MOST_SCORES
    return case if fits and _fits(case, case.input_shapes) else None


def _paged(dice: Dice, name: str) -> Workload | None:
    kind = dice.deal("kind", ("decode", "decode", "speculative", "prefill", "chunk", "mixed", "mixed"))
    longest = _length(dice)
    count = dice.size(2 if kind == "mixed" else 1, 32 if kind in ("prefill", "chunk") else 256)
    shortest = max(8, longest // dice.deal("spread", (1, 4, 64)))
    lengths = (longest, *(dice.size(shortest, longest) for _ in range(count - 1)))
    chunk, prefills = dice.size(16, 2048), dice.size(1, max(1, count // 4))
    rows = {
        "decode": count * (1,),
        "speculative": count * (dice.size(2, 8),),
        "prefill": lengths,
        "chunk": tuple(min(chunk, length) for length in lengths),
        "mixed": tuple(min(chunk, length) if at < prefills else 1 for at, length in enumerate(lengths)),
    }[kind]
    mla = {"heads": dice.pick((8, 16, 32, 64, 128)), "key_heads": 1, "width": 512, "rope_width": 64}
    sizes: dict[str, Any] = mla if dice.deal("MLA", (True, *6 * (False,))) else _heads(dice)
    case = PagedCase(
        *("paged", name, dice.deal("type", ("bfloat16", *_TYPES[:-1])), False),
        **sizes,
        lengths=lengths,
        rows=rows,
        page_size=dice.deal("page size", _PAGE_SIZES),
        passes=TRAINING_PASSES[: 1 if kind in ("decode", "speculative") else 2],
        layout=dice.deal("layout", _LAYOUTS),
    )
    scores = case.heads * sum(own * length for own, length in zip(rows, lengths, strict=True))
    fits = scores <= MOST_SCORES and case.heads * case.width * sum(lengths) <= 4 * MOST_ELEMENTS
    return case if fits and _fits(case, case.input_shapes) else None


def _matmul(dice: Dice, name: str) -> Workload | None:
    batches, row_range, *ranges = _PRODUCT_SIZES[dice.deal("kind", tuple(_PRODUCT_SIZES))]
    multiple = dice.deal("multiple", (1, 8, 8, 64))
    count, rows = dice.size(*batches), dice.size(*row_range)
    depth, columns = (dice.round_size(least, most, min(multiple, most // 8)) for least, most in ranges)
    batch, is_fused = (count,) * (count > 1), dice.deal("fused", (True, False, False, False))
    case = MatmulCase(
        *("matmul", name, dice.deal("type", _TYPES), False),
        shapes=((*batch, rows, depth), (*batch, depth, columns), *is_fused * [(columns,)]),
        has_backward=not is_fused,
        layout=dice.deal("layout", ("transposed", *LAYOUTS)),
        laid_out=dice.pick((("a",), ("b",), ("b",), ("a", "b"))),
    )
    return case if _fits(case, case.input_shapes | {"result": case.result_shape}) else None


def _elementwise(dice: Dice, name: str) -> Workload | None:
    operation = dice.deal("operation", ("tanh", "relu", "gelu", "add", "multiply"))
    columns = dice.round_size(16, 16384, dice.deal("multiple", (1, 8, 64)))
    shape = max(1, _element_count(dice) // columns), columns
    others = [dice.pick((shape, shape, shape[1:], (shape[0], 1)))] if operation in ("add", "multiply") else []
    return ElementwiseCase(
        *("elementwise", name, dice.deal("type", _TYPES), False),
        operation=operation,
        shapes=(shape, *others),
        layout=dice.deal("layout", _LAYOUTS),
    )


def _transfer(dice: Dice, name: str) -> Workload | None:
    return TransferCase(
        *("transfer", name, dice.deal("type", ("float32", "float32", "float16")), False),
        operation=dice.deal("operation", ("to_device", "to_host")),
        shapes=((_element_count(dice) // 4,),),
    )


def _length(dice: Dice) -> int:
    """It gives way where the other dealt sizes leave no room for it."""
    return max(16, dice.size(*dice.deal("length", _LENGTHS)) // (1 + dice.tries // 200))


def _heads(dice: Dice) -> dict[str, Any]:
    heads = dice.pick(_HEADS)
    groups = [group for group in (1, 1, 1, 2, 3, 4, 5, 7, 8, heads) if heads % group == 0]
    return {"heads": heads, "key_heads": heads // dice.pick(groups), "width": dice.deal("head size", _HEAD_SIZES)}


def _element_count(dice: Dice) -> int:
    least = dice.deal("size", (1 << 8, 1 << 12, 1 << 16, 1 << 20, 1 << 23))
    return dice.size(least, 16 * least)


def _fits(case: Workload, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    return sum(map(prod, shapes.values())) <= MOST_ELEMENTS and case.cost("forward").tensor_flops <= MOST_FLOPS


FAMILIES: dict[str, Callable[[Dice, str], Workload | None]] = {
    "recurrent": _recurrent,
    "attention": _attention,
    "paged": _paged,
    "matmul": _matmul,
    "elementwise": _elementwise,
    "transfer": _transfer,
}
