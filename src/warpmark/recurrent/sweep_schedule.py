"""Chooses how sweeps cut the state, time and the batch into blocks, by estimates of their time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from warpmark.recurrent.estimates import BLOCK_START_US, STATE_NUMBERS_PER_US, launch_us, summing_us
from warpmark.recurrent.problem import Sizes
from warpmark.recurrent.scan import Scan
from warpmark.recurrent.slicing import Pass, Slicing, Slicings, slicings
from warpmark.recurrent.variants import CHUNK
from warpmark.runtime.device import Gpu
from warpmark.runtime.views import divide_up

QUERY, KEY, VALUE = range(3)  # the backward passes, by the gradient that they form

_SHARING_SLOWDOWN = 1.45  # of each of two blocks on one multiprocessor
_CARRYING_SHARE = 0.45  # of a chunk's time, if it forms no outputs
_REREAD_SHARE = 0.45  # of the inputs, by each further pass of a launch: they drift apart and miss L2
_PARTS_MARGIN = 1.08  # partial contexts are rounded twice, and leave nothing for the backward pass
_MOST_WAVES = 3  # beyond which the last wave's idle multiprocessors matter little


class Round(NamedTuple):
    """One launch."""

    us: float
    block_sequences: int
    slice_chunks: int  # whose outputs a block forms


class Forward(NamedTuple):
    us: float
    slicing: Slicing
    segment_length: int
    round: Round


class Backward(NamedTuple):
    us: float
    latent_slicing: Slicing  # for the query's and the key's pass
    value_slicing: Slicing
    segment_length: int
    adds: bool  # the key's pass follows the query's, and adds to its output
    rounds: tuple[tuple[tuple[int, ...], Round], ...]  # each with its passes


def _round(
    gpu: Gpu, sizes: Sizes, passes: Sequence[Slicing], segment_length: int, shares: bool, token_bytes: float
) -> Round:
    """Blocks that take several sequences load one while they finish another. `token_bytes` is for one head."""
    segments, chunks = divide_up(sizes.length, segment_length), divide_up(min(segment_length, sizes.length), CHUNK)
    has_states = sizes.has_state or segments > 1
    counts = [slicing.blocks for slicing in passes]
    times = [
        has_states * each.depth * each.width / STATE_NUMBERS_PER_US + chunks * each.chunk_us(gpu) for each in passes
    ]
    mean_us = sum(count * us for count, us in zip(counts, times, strict=True)) / sum(counts)
    blocks, room = sizes.heads * segments * sum(counts), gpu.multiprocessors * (1 + shares)

    def busy_us(sequences: int) -> float:
        count = blocks * divide_up(sizes.batch, sequences)
        later_waves = divide_up(count, room) - 1
        us = (later_waves + 1) * BLOCK_START_US + sequences * (max(times) + later_waves * mean_us)
        return us * _SHARING_SLOWDOWN if shares and count > gpu.multiprocessors else us

    runs = {divide_up(sizes.batch, max(1, waves * room // blocks)) for waves in range(1, _MOST_WAVES + 1)}
    us, sequences = min((busy_us(run), run) for run in (runs if segments == 1 else set()) | {1})
    state_bytes = has_states * segments * sizes.state_bytes * min(2, len(passes))
    return Round(launch_us(gpu, us, sizes.tokens * token_bytes + state_bytes), sequences, chunks)


def _segment_lengths(gpu: Gpu, sizes: Sizes, blocks: int, shares: bool) -> set[int]:
    """Those that fill half a wave of blocks, one or a few, and the longest."""
    room, scan = gpu.multiprocessors * (1 + shares), Scan.for_segments(gpu, sizes)
    counts = {1} | {waves * room // (sizes.batch * sizes.heads * blocks) for waves in range(1, _MOST_WAVES + 1)}
    return {scan.segment_length(count) for count in counts | {max(counts) // (2 * _MOST_WAVES)}}


def _slices_of_time(gpu: Gpu, sizes: Sizes, slicing: Slicing, whole: Round) -> Round:
    """Idle multiprocessors take a share of the outputs, and need no other launch for it."""
    room = gpu.multiprocessors // (sizes.batch * sizes.heads * slicing.blocks)
    chunks = divide_up(whole.slice_chunks, max(1, room))
    spared_us = (whole.slice_chunks - chunks) * (1 - _CARRYING_SHARE) * slicing.chunk_us(gpu)
    return Round(whole.us - spared_us, whole.block_sequences, chunks)


def forward_options(gpu: Gpu, sizes: Sizes) -> Iterator[Forward]:
    scan = Scan.for_segments(gpu, sizes)
    ways = slicings(gpu, Pass(sizes.dtype, sizes.latent, sizes.embedding, sizes.has_key))
    if not ways:
        return
    # Fewer, slower blocks pay only where the multiprocessors run short, or time is cut to fill them.
    fills_one_wave = gpu.multiprocessors // 2 < sizes.batch * sizes.heads * ways.narrow.blocks <= gpu.multiprocessors
    for slicing in dict.fromkeys(ways[1:] if fills_one_wave else ways):
        shares, parts = slicing.can_share(gpu), slicing.depth_slices
        token_bytes = sizes.input_token_bytes + parts * sizes.embedding * sizes.item_bytes
        finish_us = summing_us(gpu, sizes.context_bytes, parts)
        for length in _segment_lengths(gpu, sizes, slicing.blocks, shares):
            only = _round(gpu, sizes, [slicing], length, shares, token_bytes)
            if length >= sizes.length:
                only = _slices_of_time(gpu, sizes, slicing, only)
            us = (scan.segments_us(length, False) + only.us + finish_us) * (_PARTS_MARGIN if parts > 1 else 1)
            yield Forward(us, slicing, length, only)


def _rounds_of_passes(latent: Slicing, value: Slicing, adds: bool) -> list[tuple[int, ...]]:
    # Memory is not float32's limit, and side by side two such kernels evict each other's instructions.
    if latent.of.dtype == "float32" and latent[1:] != value[1:]:
        return [(QUERY,), (KEY,), (VALUE,)] if adds else [(QUERY, KEY), (VALUE,)]
    return [(QUERY,), (KEY, VALUE)] if adds else [(QUERY, KEY, VALUE)]


def _backward_with(
    gpu: Gpu, sizes: Sizes, latent: Slicing, value: Slicing, adds: bool, saved_length: int
) -> Iterator[Backward]:
    scan, shares = Scan.for_segments(gpu, sizes), latent.can_share(gpu) and value.can_share(gpu)
    passes, rounds = (latent, latent, value), _rounds_of_passes(latent, value, adds)
    written = [each.depth_slices * each.of.width * sizes.item_bytes for each in passes]
    written[KEY] *= 1 + adds
    read = sizes.backward_token_bytes
    roles = 1 if adds or sizes.has_key else 2
    finish_us = summing_us(gpu, sizes.query_bytes * (1 + sizes.has_key), roles * latent.depth_slices)
    finish_us += summing_us(gpu, sizes.value_bytes, value.depth_slices * sizes.heads // sizes.value_heads)
    blocks = sum(passes[index].blocks for index in rounds[0])
    for length in _segment_lengths(gpu, sizes, blocks, shares) | ({saved_length} - {0}):
        launches = []
        for members in rounds:
            token_bytes = read * (1 + _REREAD_SHARE * (len(members) - 1)) + sum(written[index] for index in members)
            launches.append(_round(gpu, sizes, [passes[index] for index in members], length, shares, token_bytes))
        scans_us = scan.segments_us(length, sizes.has_state)
        if length != saved_length:
            scans_us += scan.segments_us(length, False)
        us = scans_us + sum(launch.us for launch in launches) + finish_us
        yield Backward(us, latent, value, length, adds, tuple(zip(rounds, launches, strict=True)))


def _latent_slicings(gpu: Gpu, sizes: Sizes, has_terms: bool) -> Slicings | None:
    return slicings(gpu, Pass(sizes.dtype, sizes.embedding, sizes.latent, True, has_terms, has_terms and sizes.has_key))


def decay_options(gpu: Gpu, sizes: Sizes) -> Iterator[Backward]:
    """For the decay's gradient alone, which the query's and the key's pass form."""
    scan = Scan.for_segments(gpu, sizes)
    for latent in dict.fromkeys(_latent_slicings(gpu, sizes, True) or ()):
        for length in _segment_lengths(gpu, sizes, 2 * latent.blocks, False):
            only = _round(gpu, sizes, [latent, latent], length, False, sizes.backward_token_bytes)
            us = 2 * scan.segments_us(length, False) + only.us
            yield Backward(us, latent, latent, length, False, (((QUERY, KEY), only),))


def backward_options(gpu: Gpu, sizes: Sizes, has_terms: bool, saved_length: int) -> Iterator[Backward]:
    """`saved_length` is that of the segments whose states the forward pass can keep, or zero."""
    latent = _latent_slicings(gpu, sizes, has_terms)
    value = slicings(gpu, Pass(sizes.dtype, sizes.latent, sizes.embedding, sizes.has_key))
    if not (latent and value):
        return
    for pair in dict.fromkeys([*zip(latent, value, strict=True), (latent.narrow, value.wide)]):
        for adds in (False, True) if pair[0].depth_slices == 1 and not sizes.has_key else (False,):
            yield from _backward_with(gpu, sizes, *pair, adds, saved_length)
