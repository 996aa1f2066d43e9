"""Parameters are packed as a C++ compiler lays them out."""

import ctypes
import struct

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from warpmark.runtime.params import Access, Divisor, Int64, PackedParams, all_have_boxes, loaded
from warpmark.runtime.views import View

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
LARGEST = 2**31 - 1
ADDRESS = 1 << 40
MATRIX = View.contiguous("x", "bfloat16", (2, 3, 5, 16))


def packed(*fields, has_tma=True):
    return bytes(PackedParams(fields, has_tma).bind({"x": ADDRESS}, lambda _, address: struct.pack("<Q120x", address)))


def c_struct(*members):
    fields = [(f"member{index}", type(member)) for index, member in enumerate(members)]
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})(*members)


def c_matrix(view):
    if view is None:
        return c_struct(*[ctypes.c_int64(0)] * 7)
    sizes = map(ctypes.c_int32, (*view.shape[2:], Access.VECTORS))
    return c_struct(ctypes.c_uint64(ADDRESS), *map(ctypes.c_int64, view.strides), *sizes)


def c_value(field):
    if field is None or isinstance(field, View):
        return c_matrix(field)
    if isinstance(field, Int64):
        return ctypes.c_int64(field.value)
    if isinstance(field, Divisor):
        return c_struct(*map(ctypes.c_uint32, struct.unpack("<3I", field.packed())))
    return c_struct(*map(c_value, field)) if isinstance(field, tuple) else ctypes.c_int32(field)


leaves = st.one_of(
    st.sampled_from([None, MATRIX, True, False]),
    st.integers(-LARGEST - 1, LARGEST),
    st.integers(-(2**63), 2**63 - 1).map(Int64),
    st.integers(0, LARGEST).map(Divisor),
)


@seeded
@given(st.recursive(leaves, lambda fields: st.lists(fields, min_size=1, max_size=5).map(tuple), max_leaves=12))
def test_nested_structs_match_the_c_layout(field):
    assert packed(1, field, 2) == bytes(c_value((1, field, 2)))


@seeded
@given(st.integers(1, LARGEST), st.integers(0, LARGEST))
@example(1, LARGEST)
@example(LARGEST, LARGEST)
@example(2**30 + 1, LARGEST)
def test_divisor_divides_exactly(count, dividend):
    value, multiplier, shift = struct.unpack("<iII", Divisor(count).packed())
    assert value == count
    last_multiple = LARGEST // count * count
    for number in (dividend, last_multiple, last_multiple - 1):
        assert number * multiplier >> shift == number // count


def test_tensor_map_is_aligned_and_made_for_the_slice():
    data = packed(7, loaded(MATRIX.sliced(2, 1, 4)), 9)
    assert len(data) == 64 + 192 + 64
    assert struct.unpack_from("<Q120xQ4q3i", data, 64) == (*[ADDRESS + 32] * 2, 240, 80, 16, 1, 3, 16, Access.BOXES)
    assert struct.unpack_from("<i", data, 256) == (9,)


@pytest.mark.parametrize(
    ("changes", "access"),
    [
        ({}, Access.BOXES),
        ({"strides": (0, 0, 16, 1)}, Access.BOXES),
        ({"strides": (240, 80, -16, 1)}, Access.VECTORS),
        ({"strides": (240, 80, 0, 1)}, Access.VECTORS),
        ({"strides": (1 << 39, 80, 16, 1)}, Access.VECTORS),
        ({"strides": (240, 80, 1, 5)}, Access.ELEMENTS),
        ({"strides": (300, 100, 20, 1)}, Access.ELEMENTS),
        ({"shape": (2, 3, 5, 12)}, Access.ELEMENTS),
        ({"offset_bytes": 2}, Access.ELEMENTS),
        ({"buffer_is_aligned": False}, Access.ELEMENTS),
    ],
)
def test_widest_access_that_the_layout_allows(changes, access):
    tiled = loaded(MATRIX._replace(**changes))
    assert packed(tiled)[176] == access
    assert packed(tiled, has_tma=False)[176] == min(access, Access.VECTORS)
    assert all_have_boxes((1, (tiled, loaded(None)))) == (access == Access.BOXES)


def test_binding_leaves_earlier_bindings_alone():
    params = PackedParams((MATRIX,), has_tma=False)
    bound = [params.bind({"x": address}, None) for address in (16, 32)]
    assert [struct.unpack_from("<Q", data) for data in bound] == [(16,), (32,)]
