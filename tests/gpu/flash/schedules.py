"""A small problem for each way that the work can be divided.

Nearly all tests take their widths from here, so that they share kernel variants: a cold run spends its time compiling.
The widths are ragged against a tile, yet leave rows 16-byte aligned.
"""

from tests.attention_cases import Dense, Paged
from tests.gpu.calls import each

DENSE = Dense(batch=2, heads=4, key_heads=2, rows=150, length=210)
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

each_operation = each("problem", OPERATIONS)
each_main_schedule = each("problem", MAIN_SCHEDULES)
each_schedule = each("problem", SCHEDULES)
