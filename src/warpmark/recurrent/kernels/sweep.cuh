// One fused pass through time for a state that fits a warpgroup's registers:
//
//   output_t = state_t query_t, with the state of state.cuh, forward or backward in time.
//
// The context and each gradient are this pass over different arrays. A block has three warpgroups: one loads
// chunks, one carries the state and publishes it in shared memory before each chunk, and one forms the outputs.
#pragma once

#include "recurrent/kernels/state.cuh"
#include "tiles/square_loader.cuh"
#include "tiles/store.cuh"

constexpr int kSweepThreads = 3 * kWarpgroupThreads;

// The decay enters a chunk in four places, and the passes for the query's and the key's gradient take two each.
// Both dot their state's part of the output with a partner (the array whose gradient they form), which covers
// the weights of reading and of writing the state.
enum class DecayTerms : int {
  kNone,
  kWithCarry,   // and the factor that carries the state past the chunk
  kWithScores,  // and the weights of the scores within the chunk
};

enum SweepInput : int { kQueries, kKeys, kValues, kPartner };

// A pass is cut into slices of its state, one to a block. Depth slices give partial outputs, which lie along
// the head dimension. A short pass may be cut along time too: a block then forms the outputs of `slice_chunks`
// chunks, and carries the state through those before them by itself.
template <class Element> struct SweepJob {
  TiledMatrix<Element> inputs[4], output;
  Matrix<float> entering, leaving;
  Matrix<float> final_adjoint;  // the gradient of the leaving state, for DecayTerms::kWithCarry
  Matrix<float> decay_shares;
  Divisor depth_slices, width_slices;
  int slice_chunks, reverse, adds_to_output, include_current;
  DecayTerms decay_terms;
};

// Direction and decay terms are chosen at run time: neighbouring multiprocessors share an instruction cache,
// which holds the code of one pass and not that of two.
template <class Element, int kDepth, int kWidth, bool kLoadsKeys, bool kMayHaveTerms, bool kLoadsPartner, bool kRefined,
          int kSharedBytes>
struct Sweep {
  using Format = FullRange<Element>;
  using DepthTile = SharedTile<Format, kChunk, kDepth>;
  using WidthTile = SharedTile<Format, kChunk, kWidth>;
  using StateTile = SharedTile<Format, kWidth, kDepth>;
  using Loader = SquareLoader<Element, Format>;
  using Writer = TileWriter<Element, 1>;
  static constexpr int kBands = kWidth / kTileRows, kFillers = kLoaderWarps<Format>;

  static constexpr int kRingBytes =
      kSharedBytes - SharedArena::kSmallBytes - StateTile::kBytes - Loader::kBytes - Writer::kBytes;
  static constexpr int kDepthBytes = (1 + kLoadsKeys) * DepthTile::kBytes;
  static constexpr int kWidthBytes = (1 + kLoadsPartner) * WidthTile::kBytes;
  static constexpr int kDepthStages = lesser(4, kRingBytes / (kDepthBytes + kWidthBytes));
  static_assert(kDepthStages >= 1);

  // With stages to spare, a chunk's inputs come and go together, on the values' barriers.
  static constexpr bool kLoadsTogether = Format::kParts == 1 && kDepthStages > 1;
  static constexpr int kWidthStages =
      kLoadsTogether ? kDepthStages : lesser(4, (kRingBytes - kDepthStages * kDepthBytes) / kWidthBytes);
  template <class Tile, int kStages>
  using InputRing = typename Choose<kLoadsTogether, FollowingRing<Tile, kStages>, Ring<Tile, kStages>>::Type;

  static constexpr int kLoaderRegisters = Format::kParts == 1 ? 56 : 80;
  static constexpr int kCarrierRegisters = kMayHaveTerms && kDepth > kPanel ? 248 : 208;
  static constexpr int kOutputRegisters = 504 - kLoaderRegisters - kCarrierRegisters;

  const SweepJob<Element>& job;
  const Timeline& timeline;
  Segment segment;
  const bool has_carry_term, has_terms;
  const int slice;
  int depth_slice, first_width, first_output;
  bool ends_segment;
  SharedArena arena;
  ChunkPowers& powers;
  const InputRing<DepthTile, kDepthStages> queries, keys;
  const Ring<WidthTile, kWidthStages> values;
  const typename Choose<kLoadsPartner, InputRing<WidthTile, kWidthStages>, Ring<WidthTile, kWidthStages>>::Type partner;
  const Ring<StateTile, 1> states;
  Loader loader;

  INLINE Sweep(const SweepJob<Element>& job, const Timeline& timeline, FlatIndex unit, int slice)
      : job(job), timeline(timeline), segment(timeline, unit, job.reverse),
        has_carry_term(kMayHaveTerms && job.decay_terms == DecayTerms::kWithCarry),
        has_terms(kMayHaveTerms && job.decay_terms != DecayTerms::kNone),
        slice(slice), powers(*arena.take_small<ChunkPowers>()),
        queries(arena, kFillers, has_carry_term || !kLoadsKeys ? 2 : 1),
        keys(kLoadsKeys ? decltype(keys)(arena, kFillers, 2) : queries),
        values(arena, kFillers, 2),
        partner(partner_ring()), states(arena, kWarpgroupWarps, 1), loader(arena) {
    FlatIndex flat{u32(slice)};
    first_width = flat.take(job.width_slices) * kWidth;
    depth_slice = flat.take(job.depth_slices);
    first_output = kMayHaveTerms ? 0 : flat.rest * job.slice_chunks;
    ends_segment = kMayHaveTerms || first_output + job.slice_chunks >= segment.chunks;
    if (!ends_segment) segment.chunks = first_output + job.slice_chunks;
  }

  INLINE void run() {
    begin_work();
    const int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
      ptx::set_register_count<kLoaderRegisters>();
      if (is_idle_loader<Format>()) return;
      if constexpr (kLoadsTogether) load_chunks();
      else load_squares();
    } else if (warpgroup == 1) {
      ptx::set_register_count<kCarrierRegisters>();
      carry_state();
    } else {
      ptx::set_register_count<kOutputRegisters>();
      powers.fill(decay_of(timeline.decay, segment.head), segment.reverse, job.include_current);
      form_outputs();
    }
  }

 private:
  INLINE auto partner_ring() {
    if constexpr (kLoadsPartner) return InputRing<WidthTile, kWidthStages>(arena, kFillers, 1 + has_carry_term);
    else return values;
  }

  static INLINE void wait_for_powers() { ptx::sync_threads(1, 2 * kWarpgroupThreads); }

  INLINE void write_share(int warpgroup, float share) const {
    const int block = (segment.batch * timeline.segments + segment.index) * job.depth_slices * job.width_slices + slice;
    if (has_terms) write_decay_share(job.decay_shares, (2 * block + warpgroup) * kWarpgroupWarps, segment.head, share);
  }

  INLINE bool is_loaded(int input) const {
    return input == kKeys ? kLoadsKeys : input != kPartner || (kLoadsPartner && has_terms);
  }
  INLINE Position tokens(int turn, int input, int panel = 0) const {
    return segment.tokens(turn, (input < kValues ? depth_slice * kDepth : first_width) + panel * kPanel);
  }
  static INLINE int panels(int input) { return (input < kValues ? kDepth : kWidth) / kPanel; }

  INLINE void load_chunks() const {
    KEEP_ROLLED for (int turn = 0; turn < segment.chunks; ++turn) {
      const Vacancy stage = values.vacancy(turn);
      start_load(values[turn], job.inputs[kValues], tokens(turn, kValues), stage);
      start_load(queries[turn], job.inputs[kQueries], tokens(turn, kQueries), stage);
      if (is_loaded(kKeys)) start_load(keys[turn], job.inputs[kKeys], tokens(turn, kKeys), stage);
      if (is_loaded(kPartner)) start_load(partner[turn], job.inputs[kPartner], tokens(turn, kPartner), stage);
      stage.publish();
    }
  }

  // With one stage, inputs go in the order that their readers release them, after any that have a second.
  INLINE int input_at(int step) const {
    if (kDepthStages > 1) return step;
    if (kWidthStages > 1) step ^= 2;
    return step < kValues && !has_carry_term ? step ^ 1 : step;
  }

  // Splitting takes much code, so the loops stay rolled and one copy serves every square of every input.
  INLINE void load_squares() {
    KEEP_ROLLED for (int turn = 0;; ++turn) {
      KEEP_ROLLED for (int step = 0; step < 4; ++step) {
        const int input = input_at(step);
        if (!is_loaded(input)) continue;
        const Vacancy stage = input < kValues ? (input == kKeys ? keys.vacancy(turn) : queries.vacancy(turn))
                                              : (input == kPartner ? partner.vacancy(turn) : values.vacancy(turn));
        KEEP_ROLLED for (int panel = 0; panel < panels(input); ++panel) {
          const u32 target = stage.tile + panel * Loader::Square::kBytes;
          loader.load({stage, target, turn < segment.chunks, panel + 1 == panels(input)}, job.inputs[input],
                      tokens(turn, input, panel));
          if (turn == segment.chunks) return;
          if (turn + 1 < segment.chunks)
            prefetch<typename Loader::Square>(job.inputs[input], tokens(turn + 1, input, panel));
        }
      }
    }
  }

  INLINE Position band_position(int band) const {
    return segment.state(first_width + band * kTileRows, depth_slice * kDepth);
  }

  INLINE void carry_state() const {
    // The tangent is the state's derivative by the carry factor of this segment's whole chunks.
    Accumulator<kDepth> state[kBands], tangent[kBands];
    const bool leaves = ends_segment && job.leaving.exists();
    float share = 0.f;
    UNROLL for (int band = 0; band < kBands; ++band) {
      state[band].read(job.entering, band_position(band));
      tangent[band].clear();
    }
    wait_for_powers();
    KEEP_ROLLED for (int turn = 0; turn < segment.chunks; ++turn) {
      if (turn >= first_output) publish_state(state, turn - first_output);

      const bool is_last = turn + 1 == segment.chunks;
      values.wait_until_full(turn);
      if (has_carry_term) {
        share += read_tangent(tangent, turn);
        if (is_last) break;
        advance_tangent(tangent, state);
      }
      if (is_last && !leaves) break;

      UNROLL for (int band = 0; band < kBands; ++band) {
        start_state_update<kRefined>(state[band], keys, values[turn], band * kTileRows, powers, segment, turn);
      }
      finish_products(state);
      keys.release(turn);
      values.release(turn);
    }
    UNROLL for (int band = 0; band < kBands && leaves; ++band) state[band].write(job.leaving, band_position(band));
    share *= powers.slope.across(kChunk);
    if (has_carry_term && job.final_adjoint.exists()) share += final_carry_term(tangent, state);
    write_share(0, share);
  }

  INLINE void publish_state(const Accumulator<kDepth> (&state)[kBands], int state_turn) const {
    states.vacancy(state_turn).wait();
    UNROLL for (int band = 0; band < kBands; ++band) write_tile(states[state_turn], band * kTileRows, state[band]);
    ptx::fence_shared_stores();
    states.vacancy(state_turn).publish();
  }

  // The product of the leaving state's derivative and its gradient, from the arrays before the last chunk.
  INLINE float final_carry_term(const Accumulator<kDepth> (&tangent)[kBands],
                                Accumulator<kDepth> (&state)[kBands]) const {
    const int length = segment.chunk(segment.chunks - 1).length;
    const float carry = powers.value.across(length) * powers.slope.across(kChunk), slope = powers.slope.across(length);
    RowDots dots;
    UNROLL for (int band = 0; band < kBands; ++band) {
      UNROLL for (int i = 0; i < kDepth / 2; ++i)
        state[band][i] = fmaf(tangent[band][i], carry, slope * state[band][i]);
      Accumulator<kDepth> adjoint;
      adjoint.read(job.final_adjoint, band_position(band));
      dots.add(adjoint, state[band]);
    }
    return dots.total();
  }

  // The tangent's product with what this chunk adds to the state's gradient.
  INLINE float read_tangent(const Accumulator<kDepth> (&tangent)[kBands], int turn) const {
    RowDots dots;
    if constexpr (kLoadsPartner) partner.wait_until_full(turn);
    if (turn > 0) {
      UNROLL for (int band = 0; band < kBands; ++band) {
        const auto weighted =
            weighted_columns<kRefined>(partner[turn], band * kTileRows, powers.value.by_distance(false, kChunk));
        queries.wait_until_full(turn);
        constexpr int kColumns = Format::kParts == 1 && !kRefined ? kDepth : kPanel;
        UNROLL for (int first = 0; first < kDepth; first += kColumns) {
          Accumulator<kColumns> adjoint;
          start_product(adjoint, weighted, columns_of(queries[turn], first));
          finish_products(adjoint);
          dots.add(adjoint, tangent[band].template columns<kColumns>(first));
        }
      }
    }
    queries.release(turn);
    if constexpr (kLoadsPartner) partner.release(turn);
    return dots.total();
  }

  INLINE void advance_tangent(Accumulator<kDepth> (&tangent)[kBands],
                              const Accumulator<kDepth> (&state)[kBands]) const {
    const float carry = powers.value.across(kChunk);
    UNROLL for (int band = 0; band < kBands; ++band) {
      UNROLL for (int i = 0; i < kDepth / 2; ++i) tangent[band][i] = fmaf(tangent[band][i], carry, state[band][i]);
    }
  }

  template <class Inputs> static INLINE void pass_over(const Inputs& inputs, int turn) {
    inputs.wait_until_full(turn);
    inputs.release(turn);
  }

  INLINE void form_outputs() {
    Writer writer(arena);
    float share = 0.f;
    wait_for_powers();
    KEEP_ROLLED for (int turn = 0; turn < first_output; ++turn) {
      pass_over(queries, turn);
      if constexpr (kLoadsKeys) pass_over(keys, turn);
      pass_over(values, turn);
    }
    KEEP_ROLLED for (int turn = first_output; turn < segment.chunks; ++turn) {
      const Chunk chunk = segment.chunk(turn);
      Accumulator<kChunk> scores, pairs;
      Accumulator<kWidth> output;
      if constexpr (kLoadsTogether) values.wait_until_full(turn);
      if (has_terms && !has_carry_term) {
        wait_for_width_inputs(turn);
        start_product(pairs, rows_of(partner[turn]), rows_of(values[turn]));
        finish_products(pairs);
      } else {
        pairs.clear();  // or its registers would stay taken throughout the loop
      }
      queries.wait_until_full(turn);
      if constexpr (kLoadsKeys) keys.wait_until_full(turn);
      start_product(scores, rows_of(queries[turn]), rows_of(keys[turn]));
      states.wait_until_full(turn - first_output);
      start_product(output, rows_of(queries[turn]), rows_of(states[turn]));

      finish_products<1>(scores);
      if constexpr (kLoadsKeys) keys.release(turn);
      if (has_terms && !has_carry_term) share += dot_by_lag(pairs, scores, powers.slope.for_scores());
      const auto weights = masked_fragments(scores);
      finish_products(output);
      queries.release(turn);
      states.release(turn - first_output);
      wait_for_width_inputs(turn);
      if (has_terms) share += state_term(output, turn, chunk.length);

      const float* reading = powers.value.by_distance(segment.reverse, chunk.length) + thread_row();
      const float row_weights[2] = {reading[0], reading[8]};
      // A split product takes a panel at a time anyway, and each panel's store then overlaps the next product.
      constexpr int kPiece = Format::kParts == 1 ? kWidth : kPanel;
      UNROLL for (int first = 0; first < kWidth; first += kPiece) {
        Accumulator<kPiece> piece = output.template columns<kPiece>(first);
        start_merged_product(piece, weights, columns_of(values[turn], first),
                             [&](int i, float from_state, float from_chunk) INLINE_LAMBDA {
                               return fmaf(from_state, row_weights[row_half(i)], from_chunk);
                             });
        finish_products(piece);
        if (first + kPiece == kWidth) values.release(turn);
        const Position at{segment.batch, depth_slice * timeline.heads + segment.head, chunk.first, first_width + first};
        if (job.output.matrix.exists()) writer.write(job.output, at, piece, job.adds_to_output);
      }
    }
    write_share(1, share);
    writer.finish();
  }

  INLINE void wait_for_width_inputs(int turn) const {
    if constexpr (!kLoadsTogether) values.wait_until_full(turn);
    if (is_loaded(kPartner)) partner.wait_until_full(turn);
  }

  INLINE Fragments<Format, kChunk> masked_fragments(Accumulator<kChunk> scores) const {
    const float* mask = powers.value.for_scores();
    UNROLL for (int i = 0; i < scores.kCount; ++i)
      scores[i] = masked(scores[i], mask[row_offset(i) - column_offset(i)]);
    return Fragments<Format, kChunk>(scores);
  }

  INLINE float state_term(const Accumulator<kWidth>& from_state, int turn, int length) const {
    RowDots dots;
    dots.add(from_state, read_tile(rows_of(partner[turn])));
    finish_reads();
    if constexpr (kLoadsPartner) partner.release(turn);
    const float* reading = powers.slope.by_distance(segment.reverse, length) + thread_row();
    return dots.weighted(reading[0], reading[8]);
  }

  // Values 0 and 6 of a thread lie on one diagonal, as do 1 and 7, 4 and 10, and so on: each pair shares a weight.
  static INLINE float dot_by_lag(const Accumulator<kChunk>& a, const Accumulator<kChunk>& b, const float* weights) {
    float sums[2] = {};
    UNROLL for (int i = -4; i < a.kCount; i += i % 2 ? 3 : 1) {
      const int below = i + 6;
      const float diagonal = (i >= 0 ? a[i] * b[i] : -0.f) + (below < a.kCount ? a[below] * b[below] : -0.f);
      const float weight = weights[8 - column_offset(below)];
      if (weight != 0.f) sums[below % 2] = fmaf(diagonal, weight, sums[below % 2]);
    }
    return sums[0] + sums[1];
  }
};
