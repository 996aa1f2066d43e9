// What the three warpgroups of a sweep share, and the one that loads.
#pragma once

#include "recurrent/kernels/state.cuh"

// The decay enters a chunk in four places, and the passes for the query's and the key's gradient take two each.
// Both dot their state's part of the output with a partner (the array whose gradient they form), which covers
// the weights of reading and of writing the state.
enum class DecayTerms : int {
  kNone,
  kWithCarry,   // and the factor that carries the state past the chunk
  kWithScores,  // and the weights of the scores within the chunk
};

// For the decay's gradient, where 16-bit rounding errors have too few sequences to average out over.
enum class Refinement : int {
  kNone,
  kStates,  // their updates keep twice as many bits
  kTerms,   // and the carrier forms the state's terms, from the state before it is rounded
};

enum SweepInput : int { kQueries, kKeys, kValues, kPartner };

// A pass is cut into slices of its state, one to a block. Depth slices give partial outputs, which lie along
// the head dimension. A short pass may be cut along time too: a block then forms the outputs of `slice_chunks`
// chunks, and carries the state through those before them by itself. Or else a block takes several sequences in turn.
template <class Element> struct SweepJob {
  TiledMatrix<Element> inputs[4], output;
  Matrix<float> entering, leaving;
  Matrix<float> final_adjoint;  // the gradient of the leaving state, for DecayTerms::kWithCarry
  Matrix<float> decay_shares;
  Divisor depth_slices, width_slices;
  int batch, block_sequences, slice_chunks, reverse, adds_to_output, include_current;
  DecayTerms decay_terms;
};

// Direction and decay terms are chosen at run time: neighbouring multiprocessors share an instruction cache,
// which holds the code of one pass and not that of two. Depth and width are multiples of 16.
template <class Config, int kDepth_, int kWidth_, bool kLoadsKeys_, bool kMayHaveTerms_, Refinement kRefinement>
struct SweepStages {
  using Element = typename Config::Element;
  using Format = OperandFormat<Element>;
  static constexpr int kDepth = kDepth_, kWidth = kWidth_, kResidentBlocks = Config::kResidentBlocks;
  static constexpr bool kLoadsKeys = kLoadsKeys_, kMayHaveTerms = kMayHaveTerms_;
  static constexpr bool kRefined = kRefinement >= Refinement::kStates;
  static constexpr bool kRefinedTerms = kRefinement == Refinement::kTerms;
  static constexpr bool kLoadsPartner = kMayHaveTerms && Config::kHasKey, kSplits = Format::kParts > 1;

  using DepthTile = SharedTile<Format, kChunk, whole_panels(kDepth)>;
  using WidthTile = SharedTile<Format, kChunk, whole_panels(kWidth)>;
  using StateTile = SharedTile<Format, kWidth, whole_panels(kDepth)>;
  using Writer = TileWriter<Element, 1>;
  static constexpr int kBands = divide_up(kWidth, kTileRows), kFillers = kSplits ? kWarpgroupWarps : kLandingWarps;

  static constexpr int kSlotBytes = kSplits * kFewestSlotBytes, kMostStages = kSplits ? 2 : 4;
  static constexpr int kRingBytes =
      Config::kSharedBytes - SharedArena::kSmallBytes - StateTile::kBytes - kSlotBytes - Writer::kBytes;
  static constexpr int kDepthBytes = (1 + kLoadsKeys) * DepthTile::kBytes;
  static constexpr int kWidthBytes = (1 + kLoadsPartner) * WidthTile::kBytes;
  static constexpr int kDepthStages = lesser(kMostStages, kRingBytes / (kDepthBytes + kWidthBytes));
  static_assert(kDepthStages >= 1);

  // With stages to spare, a chunk's inputs come and go together, on the values' barriers.
  static constexpr bool kLoadsTogether = !kSplits && kDepthStages > 1;
  static constexpr int kWidthStages =
      kLoadsTogether ? kDepthStages : lesser(kMostStages, (kRingBytes - kDepthStages * kDepthBytes) / kWidthBytes);
  template <class Tile, int kStages>
  using InputRing = typename Choose<kLoadsTogether, FollowingRing<Tile, kStages>, Ring<Tile, kStages>>::Type;

  const SweepJob<Element>& job;
  const Timeline& timeline;
  Segment segment;
  const bool has_carry_term, has_terms, carrier_has_terms;
  const int slice;
  int depth_slice, first_width, first_output, end_sequence;
  u32 earlier_turns = 0;  // of this block's sequences
  bool ends_segment;
  SharedArena arena;
  ChunkPowers& powers;
  float* const state_units;  // of every 16 rows of the published state
  const InputRing<DepthTile, kDepthStages> queries, keys;
  const Ring<WidthTile, kWidthStages> values;
  const typename Choose<kLoadsPartner, InputRing<WidthTile, kWidthStages>, Ring<WidthTile, kWidthStages>>::Type partner;
  const Ring<StateTile, 1> states;
  SplitterFor<Element, kSlotBytes + kRingBytes - kDepthStages * kDepthBytes - kWidthStages * kWidthBytes> splitter;

  INLINE SweepStages(const SweepJob<Element>& job, const Timeline& timeline, FlatIndex unit, int slice)
      : job(job), timeline(timeline), segment(timeline, unit, job.reverse),
        has_carry_term(kMayHaveTerms && job.decay_terms == DecayTerms::kWithCarry),
        has_terms(kMayHaveTerms && job.decay_terms != DecayTerms::kNone),
        carrier_has_terms(kRefinedTerms ? has_terms : has_carry_term), slice(slice),
        powers(*arena.take_small<ChunkPowers>()), state_units(*arena.take_small<float[kWidth / 16]>()),
        queries(arena, kFillers, carrier_has_terms || !kLoadsKeys ? 2 : 1),
        keys(kLoadsKeys ? decltype(keys)(arena, kFillers, 2) : queries), values(arena, kFillers, 2),
        partner(partner_ring()), states(arena, kWarpgroupWarps, 1), splitter(arena) {
    FlatIndex flat{u32(slice)};
    first_width = flat.take(job.width_slices) * kWidth;
    depth_slice = flat.take(job.depth_slices);
    first_output = kMayHaveTerms ? 0 : flat.rest * job.slice_chunks;
    ends_segment = kMayHaveTerms || first_output + job.slice_chunks >= segment.chunks;
    if (!ends_segment) segment.chunks = first_output + job.slice_chunks;
    segment.batch *= job.block_sequences;
    end_sequence = uniform(lesser(segment.batch + job.block_sequences, job.batch));
  }

  // Returns whether there is one.
  INLINE bool next_sequence() {
    earlier_turns += segment.chunks;
    return ++segment.batch < end_sequence;
  }

  // The rings' count for one of this sequence's turns.
  INLINE u32 count(int turn) const { return earlier_turns + turn; }

  template <class Tile> static INLINE auto by_depth(Tile tile) {
    return rows_of(tile.template first_columns<kDepth>());
  }
  template <class Tile> static INLINE auto by_width(Tile tile) {
    return rows_of(tile.template first_columns<kWidth>());
  }

  template <class Inputs> static INLINE void pass_over(const Inputs& inputs, u32 count) {
    inputs.wait_until_full(count);
    inputs.release(count);
  }

  static INLINE void wait_for_powers() { ptx::sync_threads(1, 2 * kWarpgroupThreads); }

  INLINE void write_share(int warpgroup, float share) const {
    const int block = (segment.batch * timeline.segments + segment.index) * job.depth_slices * job.width_slices + slice;
    if (has_terms) write_decay_share(job.decay_shares, (2 * block + warpgroup) * kWarpgroupWarps, segment.head, share);
  }

  INLINE bool is_loaded(int input) const {
    return input == kKeys ? kLoadsKeys : input != kPartner || (kLoadsPartner && has_terms);
  }

  template <Side kSide> INLINE void load() {
    do {
      KEEP_ROLLED for (int turn = 0; turn < segment.chunks; ++turn) {
        if constexpr (kLoadsTogether) load_together(turn);
        else load_one_by_one<kSide>(turn);
      }
    } while (next_sequence());
  }

 private:
  INLINE auto partner_ring() {
    if constexpr (kLoadsPartner) return InputRing<WidthTile, kWidthStages>(arena, kFillers, 1 + carrier_has_terms);
    else return values;
  }

  INLINE Position tokens(int turn, int input) const {
    return segment.tokens(turn, input < kValues ? depth_slice * kDepth : first_width);
  }

  INLINE void load_together(int turn) const {
    const u32 n = count(turn);
    const Vacancy stage = values.vacancy(n);
    start_load(values[n], job.inputs[kValues], tokens(turn, kValues), stage);
    start_load(queries[n], job.inputs[kQueries], tokens(turn, kQueries), stage);
    if (is_loaded(kKeys)) start_load(keys[n], job.inputs[kKeys], tokens(turn, kKeys), stage);
    if (is_loaded(kPartner)) start_load(partner[n], job.inputs[kPartner], tokens(turn, kPartner), stage);
    stage.publish();
  }

  // With one stage, inputs go in the order that their readers release them, after any that have a second.
  INLINE int input_at(int step) const {
    if (kDepthStages > 1) return step;
    if (kWidthStages > 1) step ^= 2;
    return step < kValues && !has_carry_term ? step ^ 1 : step;
  }

  // One copy of the code serves every input.
  template <Side kSide> INLINE void load_one_by_one(int turn) {
    using Square = SharedTile<Format, kChunk, kPanel>;
    const u32 n = count(turn);
    KEEP_ROLLED for (int step = 0; step < 4; ++step) {
      const int input = input_at(step), columns = input < kValues ? kDepth : kWidth;
      if (!is_loaded(input)) continue;
      const Vacancy stage = input < kValues ? (input == kKeys ? keys.vacancy(n) : queries.vacancy(n))
                                            : (input == kPartner ? partner.vacancy(n) : values.vacancy(n));
      const TiledMatrix<Element>& source = job.inputs[input];
      if constexpr (kSplits) {
        splitter.template load<kSide>(Square{stage.tile}, source, tokens(turn, input), stage, columns);
        const bool wraps = turn + 1 == segment.chunks;
        Position next = tokens(wraps ? 0 : turn + 1, input);
        next.batch += wraps;
        if (next.batch < end_sequence) splitter.template prefetch<kSide, Square>(source, next, columns);
      } else {
        KEEP_ROLLED for (int panel = 0; panel * kPanel < columns; ++panel) {
          const Square square{stage.tile + panel * Square::kBytes};
          start_load(square, source, tokens(turn, input).moved(0, panel * kPanel), stage);
        }
        stage.publish();
      }
    }
  }
};
