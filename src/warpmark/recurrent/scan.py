"""Plans the passes that carry a state through time without forming outputs."""

from functools import lru_cache
from typing import NamedTuple

from warpmark.recurrent.estimates import BLOCK_START_US, STATE_NUMBERS_PER_US, launch_us, products_us
from warpmark.recurrent.problem import Problem, Recurrence, Sizes, Tiles
from warpmark.recurrent.variants import CHUNK, banded_kernel, plain_kernel, resident_blocks, trimmed, widest_accumulator
from warpmark.runtime.device import Gpu
from warpmark.runtime.params import Divisor, loaded, stored
from warpmark.runtime.plan import SCRATCH, Plan
from warpmark.runtime.views import View, divide_up, round_up

_BAND_ROWS = 64
_CARRY_THREADS, _CARRY_US_PER_STRETCH = 128, 0.15
_CHUNK_US = {"bfloat16": 0.5, "float16": 0.53, "float32": 0.62}  # beside its products
_FEWEST_CHUNKS = 2  # of a segment or a stretch
_MOST_STRETCHES = 8  # of a segment
# With 16-bit inputs the state stays in the tensor cores' accumulators, which lose about 3e-7 of it each chunk.
_MOST_CHUNKS = {"bfloat16": 2048, "float16": 512, "float32": 2048}


class Timeline(NamedTuple):
    """The struct of that name in kernels/state.cuh."""

    decay: View | None
    heads: Divisor
    segments: Divisor
    length: int
    segment_length: int

    @classmethod
    def of(cls, problem: Problem, segment_length: int) -> "Timeline":
        segments = divide_up(problem.length, segment_length)
        return cls(problem.decay, Divisor(problem.heads), Divisor(segments), problem.length, segment_length)


class Scan(NamedTuple):
    """A block holds one or two bands of 64 rows and `depth` columns of the state, as [L,E] or transposed.

    Time may be cut into segments, for passes that take them side by side. To find the states that enter those, the
    scan cuts each into stretches, finds what each stretch adds, and carries a state through those sums.
    """

    gpu: Gpu
    sizes: Sizes
    is_transposed: bool
    bands: int
    depth: int
    depth_slices: int
    row_slices: int

    @classmethod
    def _of(cls, gpu: Gpu, sizes: Sizes, is_transposed: bool, bands: int) -> "Scan":
        rows, columns = (sizes.embedding, sizes.latent) if is_transposed else (sizes.latent, sizes.embedding)
        depth = min(widest_accumulator(gpu, sizes.dtype), trimmed(columns))
        return cls(
            gpu, sizes, is_transposed, bands, depth, divide_up(columns, depth), divide_up(rows, bands * _BAND_ROWS)
        )

    @classmethod
    def for_blocks(cls, gpu: Gpu, sizes: Sizes) -> "Scan":
        """Its snapshots are laid out like a given state."""
        return cls._of(gpu, sizes, False, 2)

    @staticmethod
    @lru_cache(maxsize=16)
    def for_segments(gpu: Gpu, sizes: Sizes) -> "Scan":
        bands = 1 if max(sizes.latent, sizes.embedding) <= _BAND_ROWS else 2
        both = Scan._of(gpu, sizes, True, bands), Scan._of(gpu, sizes, False, bands)
        return min(both, key=lambda scan: scan._blocks * scan._chunk_us)

    @property
    def _blocks(self) -> int:
        return self.sizes.batch * self.sizes.heads * self.depth_slices * self.row_slices

    @property
    def _room(self) -> int:
        return self.gpu.multiprocessors * resident_blocks(self.gpu, self.bands)

    @property
    def _chunk_us(self) -> float:
        return _CHUNK_US[self.sizes.dtype] + products_us(self.sizes.dtype, CHUNK * 2 * _BAND_ROWS * self.depth)

    def _most_stretches(self, segment_chunks: int, segments: int) -> int:
        room = self._room // (self._blocks * max(1, segments))
        return max(1, min(room, _MOST_STRETCHES, segment_chunks // _FEWEST_CHUNKS))

    def segment_length(self, segments: int, grain: int = CHUNK) -> int:
        """For about so many segments, each a multiple of `grain` and of its stretches."""
        chunks = divide_up(self.sizes.length, CHUNK)
        segments = max(divide_up(chunks, _MOST_CHUNKS[self.sizes.dtype]), min(segments, chunks // _FEWEST_CHUNKS))
        if segments > 1 and grain == CHUNK:
            grain *= self._most_stretches(chunks // segments // _FEWEST_CHUNKS, segments - 1)
        return round_up(divide_up(self.sizes.length, segments), grain)

    def _stretches(self, segment_length: int, has_final: bool) -> tuple[int, int]:
        """How many a segment has, and how many segments need scanning: the last one only for a final state."""
        chunks, scanned = segment_length // CHUNK, divide_up(self.sizes.length, segment_length) - (not has_final)
        return next(n for n in range(self._most_stretches(chunks, scanned), 0, -1) if chunks % n == 0), scanned

    def _launch_us(self, runs: int, tokens: int, states: float) -> float:
        """For so many runs through time in each head, each of which moves so many float32 states."""
        sizes = self.sizes
        block_us = (
            tokens / CHUNK * self._chunk_us + states * self.bands * _BAND_ROWS * self.depth / STATE_NUMBERS_PER_US
        )
        waves = divide_up(self._blocks * runs, self._room)
        nbytes = runs * (sizes.batch * sizes.heads * tokens * sizes.input_token_bytes + states * sizes.state_bytes)
        return launch_us(self.gpu, waves * (BLOCK_START_US + block_us), nbytes)

    def segments_us(self, segment_length: int, has_final: bool) -> float:
        """The time of `segment_ends`."""
        if segment_length >= self.sizes.length:
            return 0
        stretches, scanned = self._stretches(segment_length, has_final)
        count = stretches * scanned
        carry_us = launch_us(self.gpu, 1 + count * _CARRY_US_PER_STRETCH, (count + scanned) * self.sizes.state_bytes)
        return self._launch_us(count, segment_length // stretches, 1) + carry_us

    def best_cut(self, block_length: int | None, has_initial: bool, has_final: bool) -> tuple[float, int]:
        """The time of `run` and the length of its segments. It writes snapshots if there is a `block_length`."""

        def time_with(length: int) -> float:
            segments, tokens = divide_up(self.sizes.length, length), min(length, self.sizes.length)
            if segments > 1 and not block_length:
                return self.segments_us(length, has_final)
            snapshots = divide_up(tokens, block_length) if block_length else 0
            if block_length and not (has_final and segments == 1):
                tokens = (snapshots - 1) * block_length
            states = (has_initial or segments > 1) + has_final + snapshots * self.sizes.item_bytes / 4
            return self.segments_us(length, has_final) + self._launch_us(segments, tokens, states)

        counts = 1, self._room // self._blocks
        lengths = {self.segment_length(count, block_length or CHUNK) for count in counts}
        return min((time_with(length), length) for length in lengths)

    def _held(self, state: View | None) -> View | None:
        """Turns [L,E] into the blocks' layout, or back."""
        return state.transposed() if state and self.is_transposed else state

    def _launch(
        self,
        plan: Plan,
        problem: Problem,
        recurrence: Recurrence,
        timeline: Timeline,
        ends: tuple[View | None, View | None],
        segments: range,
        snapshots: Tiles | None,
        block_length: int,
    ) -> None:
        columns, rows = recurrence[:2] if self.is_transposed else recurrence[1::-1]
        config = {"depth": self.depth, "refined": problem.refines_states}
        plan.launch(
            banded_kernel(self.gpu, "state_scan", self.bands, element=problem.dtype, **config),
            self._blocks * timeline.segments,
            *(loaded(columns), loaded(rows), Tiles.params(snapshots, stored), timeline, *map(self._held, ends)),
            *map(Divisor, (self.depth_slices, self.row_slices, block_length // CHUNK)),
            *(segments.start, segments.stop, divide_up(problem.length, block_length), recurrence.reverse),
        )

    def segment_ends(
        self, plan: Plan, problem: Problem, recurrence: Recurrence, timeline: Timeline, buffer: str = SCRATCH
    ) -> tuple[View | None, View | None]:
        """Returns the states that enter the segments, and where a pass over them must leave the final one."""
        if timeline.segments == 1:
            return recurrence.initial, recurrence.final
        per_segment, scanned = self._stretches(timeline.segment_length, recurrence.final is not None)
        stretches = Timeline.of(problem, timeline.segment_length // per_segment)
        first = (timeline.segments - scanned) * per_segment if recurrence.reverse else 0
        known = range(first, min(first + scanned * per_segment, stretches.segments))
        shape = problem.state_shape[:1:-1] if self.is_transposed else problem.state_shape[2:]
        entering = plan.allocate("float32", (problem.batch, problem.heads * timeline.segments, *shape), buffer)
        with plan.reusing_scratch():
            added = plan.allocate("float32", (problem.batch, problem.heads * stretches.segments, *shape))
        self._launch(plan, problem, recurrence, stretches, (None, self._held(added)), known, None, stretches[-1])
        blocks_per_head = divide_up(added.shape[2] * added.row_vectors, _CARRY_THREADS)
        plan.launch(
            plain_kernel("segment_carry", _CARRY_THREADS, 0),
            problem.batch * problem.heads * blocks_per_head,
            *(stretches, added, entering, self._held(recurrence.initial), self._held(recurrence.final)),
            *map(Divisor, (blocks_per_head, added.row_vectors, per_segment)),
            *(int(timeline.segments), known.start, known.stop, recurrence.reverse),
        )
        return self._held(entering.sliced(3, 0, shape[1])), None

    def run(
        self,
        plan: Plan,
        problem: Problem,
        recurrence: Recurrence,
        snapshots: Tiles | None = None,
        block_length: int = CHUNK,
    ) -> None:
        """Writes the final state, and to `snapshots` the state that enters each block of tokens."""
        _, length = self.best_cut(snapshots and block_length, bool(recurrence.initial), bool(recurrence.final))
        timeline = Timeline.of(problem, length)
        with plan.reusing_scratch():
            ends = self.segment_ends(plan, problem, recurrence, timeline)
            if snapshots or ends[1]:
                self._launch(
                    plan, problem, recurrence, timeline, ends, range(timeline.segments), snapshots, block_length
                )


def scan_to_final(plan: Plan, problem: Problem, recurrence: Recurrence) -> None:
    Scan.for_segments(plan.gpu, problem.sizes).run(plan, problem, recurrence)
