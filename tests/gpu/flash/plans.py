"""Plans with awkward sharing of pages, and random ones. Every run draws the same."""

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.attention_cases import Paged, PlanArguments, make_paged_inputs

PAGE_SIZES = (1, 2, 3, 7, 8, 16, 24, 32, 48, 64, 100, 128, 256, 1000, 4096)
# The error of fewer rows than this is down to luck, and so is the plain formula's.
FEWEST_SEEING_ROWS = 8

# Each page lies at other positions in each of its sequences, and is filled to another length.
CROSSED_PLAN = PlanArguments(
    16, 7, [[4, 1, 3], [3, 4, 1], [1, 5]], [41, 35, 20], [2, 0, 1, 1, 0, 2, 1], [19, 40, 34, 0, 16, 15, 16]
)


@st.composite
def plans(draw):
    """Every sequence takes its pages from one small pool, so many are shared."""
    page_size = draw(st.sampled_from(PAGE_SIZES[:-2]))
    lengths = [draw(st.integers(1, 1500)), *draw(st.lists(st.just(0) | st.integers(1, 400), max_size=6))]
    page_count = -(-max(lengths) // page_size) + draw(st.integers(0, 40))
    generator = np.random.default_rng(draw(st.integers(0, 2**16), label="seed"))
    tables = [generator.permutation(page_count)[: -(-length // page_size)].tolist() for length in lengths]
    other_rows = generator.integers(len(lengths), size=draw(st.integers(0, 250)))
    sequence_ids = generator.permutation([*[0] * FEWEST_SEEING_ROWS, *other_rows])
    positions = generator.integers(np.maximum(lengths, 1)[sequence_ids])
    return PlanArguments(page_size, page_count, tables, lengths, sequence_ids, positions)


def check_random_plans(check, problem: Paged, examples: int) -> None:
    # Shrinking would hold the GPU for minutes.
    @settings(max_examples=examples, derandomize=True, deadline=None, phases=[Phase.generate])
    @given(plan=plans(), key_heads=st.integers(1, 3), ratio=st.integers(2, 5), causal=st.booleans())
    def check_example(plan, key_heads, ratio, causal):
        check(make_paged_inputs(problem.but(heads=key_heads * ratio, key_heads=key_heads, causal=causal), plan))

    check_example()
