"""Arrays of a library that warpmark knows only through DLPack."""

import cupy as cp
import pytest

from tests.gpu.calls import BLOCKED, SLICED, assert_same_bits, both_passes, each_dtype, forward, run
from tests.gpu.foreign import ForeignArray
from tests.gpu.gate import call_while_inputs_are_pending
from tests.gpu.layouts import Layout, fenced, offset_by_one, time_major, with_layout
from tests.gpu.transfers import download, map_arrays, output_buffers, upload
from tests.recurrent_cases import assert_accurate, make_inputs

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("byte_offset", [0, 256])
@pytest.mark.parametrize("layout", [fenced, offset_by_one, time_major])
@each_dtype
def test_foreign_inputs_give_cupy_results(dtype: str, layout: Layout, byte_offset: int) -> None:
    inputs = with_layout(make_inputs(SLICED.but(dtype=dtype).as_retnet()), layout)
    results = both_passes(map_arrays(lambda array: ForeignArray(array, byte_offset), upload(inputs)))
    assert {type(array) for array in results.values()} == {cp.ndarray}
    assert_accurate(download(results), inputs)


def test_foreign_out_buffer() -> None:
    inputs = make_inputs(SLICED)
    context = output_buffers(SLICED)["context"]
    forward(map_arrays(ForeignArray, upload(inputs)), out=ForeignArray(context.device, byte_offset=256))
    assert_accurate({"context": context.read_inside_poison()}, inputs)


def test_foreign_inputs_still_being_written_on_their_own_stream() -> None:
    inputs = make_inputs(BLOCKED)
    arrays, producer = upload(inputs), cp.cuda.Stream(non_blocking=True)
    foreign = map_arrays(lambda array: ForeignArray(array, stream=producer), arrays)
    with cp.cuda.Stream(non_blocking=True):
        results = call_while_inputs_are_pending(lambda: both_passes(foreign), arrays, producer)
    assert_same_bits(download(results), run(inputs))
