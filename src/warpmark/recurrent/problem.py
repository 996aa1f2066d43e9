"""The arrays of one recurrent problem, checked."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from warpmark.runtime.checks import require, require_float, require_rank, required
from warpmark.runtime.params import Struct, Tiled
from warpmark.runtime.views import ITEM_BYTES, View, divide_up

MAX_LATENT = 65_536
MAX_EMBEDDING = 1_024
TOKEN_AXIS = 2
_AVERAGING_RUNS, _AVERAGING_RUNS_OF_ALL_HEADS = 4, 16
_AVERAGING_TERMS = 5


def window(view: View | None, start: int, stop: int) -> View | None:
    return view and view.sliced(TOKEN_AXIS, start, stop)


class Recurrence(NamedTuple):
    """The state's recurrence, or in reverse that of its gradient. `initial` and `final` are [L,E]."""

    keys: View
    values: View
    initial: View | None
    final: View | None
    reverse: bool


class Tiles(NamedTuple):
    """Scores or states: StoredTiles in kernels/units.cuh. Only float16 has units."""

    values: View
    units: View | None

    @staticmethod
    def params(tiles: "Tiles | None", access: Callable[[View | None], Tiled]) -> Struct:
        return access(tiles and tiles.values), tiles and tiles.units


class Sizes(NamedTuple):
    """All that the choice of a schedule knows of a problem."""

    dtype: str
    batch: int
    heads: int
    value_heads: int
    length: int
    latent: int
    embedding: int
    has_key: bool
    has_state: bool

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def tokens(self) -> int:
        """Of all sequences and heads."""
        return self.batch * self.heads * self.length

    @property
    def query_bytes(self) -> int:
        return self.tokens * self.latent * self.item_bytes

    @property
    def context_bytes(self) -> int:
        return self.tokens * self.embedding * self.item_bytes

    @property
    def value_bytes(self) -> int:
        return self.context_bytes // self.heads * self.value_heads

    @property
    def state_bytes(self) -> int:
        return self.batch * self.heads * self.latent * self.embedding * ITEM_BYTES["float32"]

    @property
    def input_token_bytes(self) -> float:
        return ((1 + self.has_key) * self.query_bytes + self.value_bytes) / self.tokens

    @property
    def backward_token_bytes(self) -> float:
        """Of the inputs and the context's gradient."""
        return self.input_token_bytes + self.embedding * self.item_bytes

    def has_few_runs(self, segments: int) -> bool:
        """Whether there are too few sequences, or segments of them, for rounding errors to average out over."""
        runs = self.batch * segments
        return runs < _AVERAGING_RUNS or runs * self.heads < _AVERAGING_RUNS_OF_ALL_HEADS

    @property
    def refines_for_decay(self) -> bool:
        """With a long memory, a sequence's terms of the decay's gradient all share the states' rounding errors.

        Several sequences average them out. Fewer get states whose updates keep twice as many bits.
        """
        return self.dtype != "float32" and self.has_few_runs(1)

    def needs_refined_terms(self, block_length: int) -> bool:
        """Whether the decay's gradient would feel the rounding of the states that enter blocks of so many tokens.

        Its error falls with the root of their count, and further sequences also steady the sum's magnitude.
        """
        return self.refines_for_decay and self.batch**2 * divide_up(self.length, block_length) < _AVERAGING_TERMS


class Problem(NamedTuple):
    """`key` is the query where none was given."""

    query: View
    key: View
    value: View
    state: View | None
    decay: View | None
    include_current: bool
    refines_states: bool = False
    may_update_in_place: bool = False

    @classmethod
    def checked(cls, views: Mapping[str, View], include_current: bool) -> "Problem":
        query, value = required(views, "query"), required(views, "value")
        require_float(query)
        require_rank(query, "B,H,T,L")
        require_rank(value, "B,1 or H,T,E")
        (batch, heads, length, latent), embedding = query.shape, value.shape[3]
        if latent > MAX_LATENT:
            raise ValueError(f"query has L = {latent:,}; expected at most {MAX_LATENT:,}")
        if embedding > MAX_EMBEDDING:
            raise ValueError(f"value has E = {embedding:,}; expected at most {MAX_EMBEDDING:,}")
        require(value, query.dtype, "B,1 or H,T,E", (batch, 1, length, embedding), (batch, heads, length, embedding))
        key, state, decay = views.get("key", query), views.get("state"), views.get("decay")
        require(key, query.dtype, "B,H,T,L", query.shape)
        require(state, "float32", "B,H,L,E", (batch, heads, latent, embedding))
        require(decay, "float32", "H", (heads,))
        return cls(query, key, value, state, decay and decay.along_heads(), include_current)

    @property
    def dtype(self) -> str:
        return self.query.dtype

    @property
    def sizes(self) -> Sizes:
        shape = self.batch, self.heads, self.value.shape[1], self.length, self.latent, self.embedding
        return Sizes(self.dtype, *shape, self.has_key, self.state is not None)

    @property
    def batch(self) -> int:
        return self.query.shape[0]

    @property
    def heads(self) -> int:
        return self.query.shape[1]

    @property
    def length(self) -> int:
        return self.query.shape[2]

    @property
    def latent(self) -> int:
        return self.query.shape[3]

    @property
    def embedding(self) -> int:
        return self.value.shape[3]

    @property
    def has_key(self) -> bool:
        return self.key != self.query

    @property
    def context_shape(self) -> tuple[int, ...]:
        return self.batch, self.heads, self.length, self.embedding

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.batch, self.heads, self.latent, self.embedding

    def recurrence(self, final_state: View | None) -> Recurrence:
        return Recurrence(self.key, self.value, self.state, final_state, reverse=False)

    def window(self, start: int, stop: int, state: View | None) -> "Problem":
        query, key, value = (view.sliced(TOKEN_AXIS, start, stop) for view in self[:3])
        return self._replace(query=query, key=key, value=value, state=state)


class Gradients(NamedTuple):
    """The two gradients that come in, and the buffers of those that are wanted."""

    context: View
    final_state: View | None
    query: View | None
    value: View | None
    state: View | None
    decay: View | None
    key: View | None

    def recurrence(self, problem: Problem) -> Recurrence:
        return Recurrence(problem.query, self.context, self.final_state, self.state, reverse=True)
