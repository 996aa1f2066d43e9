"""Any strides, offset and alignment, and where the results go."""

import cupy as cp
import numpy as np

from tests.attention_cases import assert_accurate, make_inputs
from tests.gpu.allocators import metered_memory
from tests.gpu.calls import assert_same_bits, each, on_both_paths
from tests.gpu.flash.calls import (
    check_each,
    check_inputs,
    check_layouts,
    float_arrays,
    forward,
    on_device,
    output_buffers,
    run,
)
from tests.gpu.flash.schedules import DECODE, DENSE, MLA, PREFILL, RANGED, each_main_schedule, each_operation
from tests.gpu.foreign import ForeignArray
from tests.gpu.layouts import VIEWS, fenced, offset_by_one, packed, second_axis_major, time_major, with_layout
from tests.gpu.transfers import Mirror, download, map_arrays

pytestmark = on_both_paths

each_viewed_problem = each(
    "problem",
    {
        "dense": RANGED,
        "dense_float32": RANGED.but(dtype="float32"),
        "paged": PREFILL,
        "paged_float32": PREFILL.but(dtype="float32"),
        "decode": DECODE,
        "mla": MLA,
    },
)


@each_viewed_problem
def test_views_as_inputs_and_as_outputs(problem):
    layouts = (*VIEWS, second_axis_major)
    pairs = {f"inputs {layout.__name__}": (layout, fenced) for layout in layouts}
    pairs |= {f"outputs {layout.__name__}": (fenced, layout) for layout in layouts}
    check_each(lambda pair: check_layouts(problem, *pair), pairs)


@each_operation
def test_one_odd_input_among_plain_ones(problem):
    inputs = make_inputs(problem)
    cases = {f"unaligned {name}": {name: offset_by_one(array)} for name, array in float_arrays(inputs).items()}
    for name, array in float_arrays(inputs).items():
        # The first page of a cache is unused, so its heads are shared instead.
        source = array[:, :, :1] if name.endswith("cache") else array[:1]
        cases[f"broadcast {name}"] = {name: np.broadcast_to(source, array.shape)}
    check_each(lambda change: check_inputs(inputs | change), cases)


def test_one_array_as_query_key_and_value():
    inputs = make_inputs(DENSE.but(key_heads=DENSE.heads))
    arrays = on_device(inputs)
    results = forward(arrays | dict.fromkeys(("key", "value"), arrays["query"]))
    assert_accurate(download(results), inputs | dict.fromkeys(("key", "value"), inputs["query"]))


def test_latent_and_rope_as_slices_of_one_cache():
    inputs = make_inputs(MLA)
    arrays = on_device(inputs)
    for first, second in (("query", "query_rope"), ("latent_cache", "rope_cache")):
        whole = Mirror(np.concatenate([inputs[first], inputs[second]], axis=-1)).device
        arrays[first], arrays[second] = whole[..., : MLA.key_width], whole[..., MLA.key_width :]
    assert_accurate(download(forward(arrays)), inputs)


@each_operation
def test_views_with_a_unit_last_stride_are_not_copied(problem):
    def bytes_allocated(layout):
        arrays = on_device(with_layout(make_inputs(problem), layout))
        forward(arrays)  # The first call may allocate for good.
        with metered_memory() as meter:
            forward(arrays)
        return sum(meter.sizes)

    sizes = {layout.__name__: bytes_allocated(layout) for layout in (fenced, time_major, packed, offset_by_one)}
    assert 0 < max(sizes.values()) == sizes["fenced"], sizes


@each("problem", {"dense": RANGED, "paged": PREFILL, "mla": MLA})
def test_dlpack_arrays_with_a_byte_offset_give_cupy_results(problem):
    def check(layout):
        inputs = with_layout(make_inputs(problem), layout)
        output = output_buffers(inputs)["output"]
        arrays = map_arrays(lambda array: ForeignArray(array, byte_offset=256), on_device(inputs))
        lse = forward(arrays, out=ForeignArray(output.device, byte_offset=256))["lse"]
        assert type(lse) is cp.ndarray
        assert_accurate({"output": output.read_inside_poison(), "lse": lse.get()}, inputs)

    check_each(check, [fenced, offset_by_one, time_major])


@each_main_schedule
def test_out_buffers_are_overwritten_whole_and_returned(problem):
    inputs = make_inputs(problem)

    def check(names):
        buffers = {name: buffer for name, buffer in output_buffers(inputs).items() if name in names}
        out = tuple(buffers[name].device if name in buffers else None for name in ("output", "lse"))
        results = forward(on_device(inputs), out=out)
        assert [results[name].data.ptr for name in names] == [buffers[name].device.data.ptr for name in names]
        assert_same_bits(download(results) | {name: buffers[name].read_inside_poison() for name in names}, run(inputs))

    check_each(check, [("output", "lse"), ("output",), ("lse",)])


@each_main_schedule
def test_inputs_are_left_as_they_were(problem):
    inputs = make_inputs(problem)
    arrays = on_device(inputs)
    forward(arrays)
    assert_same_bits(download(float_arrays(arrays)), float_arrays(inputs))
