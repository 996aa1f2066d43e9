"""A small problem for each way that the work can be divided.

Nearly all tests take their widths from here, so that they share kernel variants: a cold run spends its time compiling.
The widths are ragged against a tile, yet leave rows 16-byte aligned.
"""

from unittest.mock import patch

from tests.attention_cases import Dense, Paged
from tests.gpu.calls import each
from warpmark.flash import forward

DENSE = Dense(batch=2, heads=4, key_heads=2, rows=150, length=210)
RANGED = DENSE.but(key_range=((3, 200), (70, 131)))
DENSE_DECODE = DENSE.but(rows=3, length=2100)
PREFILL = Paged(heads=4, key_heads=2, lengths=(210, 0, 77, 131), rows=(150, 2, 77, 9))
DECODE = PREFILL.but(lengths=(2100, 0, 1, 700), rows=1)
MLA = PREFILL.but(rope_width=8)
MLA_DECODE = DECODE.but(rope_width=8)

OPERATIONS = {"dense": DENSE, "paged": PREFILL, "mla": MLA}
# Few tiles and many keys, so the keys are split across blocks.
SPLIT = {
    "dense_decode": DENSE_DECODE,
    "dense_split": Dense(rows=70, length=4100),
    "decode": DECODE,
    "paged_split": Paged(lengths=(4100,), rows=70),
    "mla_decode": MLA_DECODE,
}
# More tiles than any GPU has multiprocessors.
QUEUED = {
    "dense_queued": DENSE.but(batch=50, key_heads=4, rows=66, length=70),
    "paged_queued": PREFILL.but(heads=8, key_heads=4, lengths=tuple(range(33, 133, 2)), rows=33),
    "decode_queued": DECODE.but(heads=8, key_heads=4, lengths=(1500, *range(0, 150, 3))),
}
SCHEDULES = OPERATIONS | SPLIT | QUEUED
# One of each kind, for tests that are slow or that compile variants of their own.
MAIN_SCHEDULES = OPERATIONS | {"decode": DECODE, "dense_queued": QUEUED["dense_queued"]}

# The widths of real models.
DENSE_128, PREFILL_128, DECODE_128 = (
    problem.but(key_width=128, value_width=128) for problem in (DENSE, PREFILL, DECODE)
)
MLA_512, MLA_DECODE_512 = (problem.but(heads=16, key_width=512, rope_width=64) for problem in (MLA, MLA_DECODE))
# Each entry needs a kernel variant of its own.
WIDE = {
    "dense_128": DENSE_128,
    "dense_72_80": DENSE.but(key_width=72, value_width=80),
    "dense_80_float32": DENSE.but(key_width=80, value_width=72, dtype="float32"),
    "paged_112_160": PREFILL.but(key_width=112, value_width=160, dtype="float16"),
    "dense_128_float32": DENSE_128.but(dtype="float32"),
    "dense_192_128": DENSE.but(key_width=192, value_width=128, dtype="float16"),
    "dense_256": DENSE.but(key_width=256, value_width=256),
    "dense_256_float32": DENSE.but(key_width=248, value_width=256, dtype="float32"),
    "dense_257_65": DENSE.but(key_width=257, value_width=65),
    "dense_1024": DENSE.but(key_width=1024, value_width=1024),
    "paged_128": PREFILL_128,
    "paged_1023_513_float32": PREFILL.but(key_width=1023, value_width=513, dtype="float32"),
    "decode_128": DECODE_128,
    "decode_256": DECODE.but(key_width=256, value_width=256, dtype="float16"),
    "decode_8_1024": DECODE.but(key_width=8, value_width=1024),
    "mla_512_64": MLA_512,
    "mla_512_64_float32": MLA_512.but(dtype="float32"),
    "mla_decode_512_64": MLA_DECODE_512,
    "mla_1024_256": MLA.but(key_width=1024, rope_width=256),
}
ANY_INT32 = (-(2**31), 2**31 - 1)
RAGGED_LENGTHS = (1, 2, 31, 33, 63, 64, 65, 127, 128, 129, 191, 192, 193, 251, 257, 383, 385)

each_operation = each("problem", OPERATIONS)
each_main_schedule = each("problem", MAIN_SCHEDULES)
each_schedule = each("problem", SCHEDULES)


def tall_tiles():
    """Small dense problems would otherwise reach only the kernels of decoding."""
    return patch.object(forward, "_MOST_BRIEF_BLOCKS", 0)


def with_key_ranges(problem: Dense) -> list[Dense]:
    end = problem.length
    inside = ((0, end), (5, end - 3), (64, 128), (63, 129), (70, 71), (end - 1, end), (end - 140, end))
    clamped_or_empty = ((-7, 100), (100, end + 9), ANY_INT32, (50, 50), (90, 20), (end, end + 5), (-9, -1))
    return [
        problem.but(causal=causal, batch=len(key_range), key_range=key_range)
        for key_range in (inside, clamped_or_empty, ((end // 2 + 1, end - 1),))
        for causal in (True, False)
    ]
