// One fused pass through time for a state that fits a warpgroup's registers:
//
//   output_t = state_t query_t, with the state of state.cuh, forward or backward in time.
//
// The context and each gradient are this pass over different arrays. A block has three warpgroups: one loads
// chunks, one carries the state and publishes it in shared memory before each chunk, and one forms the outputs.
#pragma once

#include "recurrent/kernels/state.cuh"
#include "tiles/load.cuh"
#include "tiles/store.cuh"

constexpr int kSweepThreads = 3 * kWarpgroupThreads;

// The decay enters a chunk in four places, and the passes for the query's and the key's gradient take two each.
// Both dot their state's part of the output with a partner (the array whose gradient they form), which covers
// the weights of reading and of writing the state.
enum class DecayTerms {
  kNone,
  kWithCarry,   // and the factor that carries the state past the chunk
  kWithScores,  // and the weights of the scores within the chunk
};

// A pass is cut into slices of its state, one to a block. Depth slices give partial outputs, which lie along
// the head dimension.
struct SweepJob {
  Matrix<float> entering, leaving, decay_shares;
  int depth_slices, width_slices, adds_to_output;

  INLINE int blocks() const { return depth_slices * width_slices; }
};

template <class Element> struct SweepArrays {
  const TiledMatrix<Element>&queries, &keys, &values, &partner, &output;
  const Matrix<float>& final_adjoint;  // the gradient of the leaving state, for DecayTerms::kWithCarry
};

// Pass gives Element, kDepth, kWidth, kReverse, kKeysAreQueries, kPartnerIsValues, kDecayTerms and kSharedBytes.
template <class Pass> struct Sweep {
  using Element = typename Pass::Element;
  using Format = FullRange<Element>;
  static constexpr int kDepth = Pass::kDepth, kWidth = Pass::kWidth, kBands = kWidth / kTileRows;
  static constexpr bool kReverse = Pass::kReverse;
  static constexpr bool kCarryTerm = Pass::kDecayTerms == DecayTerms::kWithCarry;
  static constexpr bool kScoreTerm = Pass::kDecayTerms == DecayTerms::kWithScores;
  static constexpr bool kHasDecayTerms = kCarryTerm || kScoreTerm;
  static constexpr bool kLoadsKeys = !Pass::kKeysAreQueries, kLoadsPartner = kHasDecayTerms && !Pass::kPartnerIsValues;

  using DepthTile = SharedTile<Format, kChunk, kDepth>;
  using WidthTile = SharedTile<Format, kChunk, kWidth>;
  using StateTile = SharedTile<Format, kWidth, kDepth>;
  using Writer = TileWriter<Element, 1>;

  static constexpr int kRingBytes = Pass::kSharedBytes - SharedArena::kSmallBytes - StateTile::kBytes - Writer::kBytes;
  static constexpr int kDepthBytes = (1 + kLoadsKeys) * DepthTile::kBytes;
  static constexpr int kWidthBytes = (1 + kLoadsPartner) * WidthTile::kBytes;
  static constexpr int kDepthStages = lesser(6, kRingBytes / (kDepthBytes + kWidthBytes));
  static constexpr int kWidthStages = lesser(6, (kRingBytes - kDepthStages * kDepthBytes) / kWidthBytes);
  static_assert(kDepthStages >= 1);

  static constexpr int kLoaderRegisters = Format::kParts == 1 ? 56 : 88;
  static constexpr int kCarrierRegisters = kCarryTerm ? 248 : 200;
  static constexpr int kOutputRegisters = 504 - kLoaderRegisters - kCarrierRegisters;

  const SweepArrays<Element> arrays;
  const SweepJob& job;
  const Timeline& timeline;
  const Segment<kReverse> segment;
  const int slice, first_depth, first_width;
  SharedArena arena;
  ChunkPowers& powers;
  const Ring<DepthTile, kDepthStages> queries, keys;
  const Ring<WidthTile, kWidthStages> values, partner;
  const Ring<StateTile, 1> states;

  INLINE Sweep(const SweepArrays<Element>& arrays, const SweepJob& job, const Timeline& timeline, FlatIndex unit, int slice)
      : arrays(arrays), job(job), timeline(timeline), segment(timeline, unit), slice(slice),
        first_depth(slice / job.width_slices * kDepth), first_width(slice % job.width_slices * kWidth),
        powers(*arena.take_small<ChunkPowers>()),
        queries(arena, kCarryTerm || !kLoadsKeys ? 2 : 1), keys(kLoadsKeys ? decltype(keys)(arena, 2) : queries),
        values(arena, 2), partner(kLoadsPartner ? decltype(partner)(arena, 1 + kCarryTerm) : values), states(arena, 1) {}

  INLINE void run(bool include_current) {
    __syncthreads();
    ptx::follow_previous_kernel();
    const int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
      ptx::set_register_count<kLoaderRegisters>();
      load_chunks();
    } else if (warpgroup == 1) {
      ptx::set_register_count<kCarrierRegisters>();
      carry_state();
    } else {
      ptx::set_register_count<kOutputRegisters>();
      powers.fill(decay_of(timeline.decay, segment.head), include_current);
      form_outputs();
    }
  }

 private:
  static INLINE void wait_for_powers() { ptx::sync_threads(1, 2 * kWarpgroupThreads); }

  INLINE void write_share(int warpgroup, float share) const {
    const int block = (segment.batch * timeline.segments + segment.index) * job.blocks() + slice;
    write_decay_share(job.decay_shares, (2 * block + warpgroup) * kWarpgroupWarps, segment.head, share);
  }

  INLINE void load_chunks() const {
    KEEP_ROLLED for (int turn = -1; turn < segment.chunks; ++turn) {
      if (turn + 1 < segment.chunks) {
        prefetch<DepthTile>(arrays.queries, segment.tokens(turn + 1, first_depth));
        if constexpr (kLoadsKeys) prefetch<DepthTile>(arrays.keys, segment.tokens(turn + 1, first_depth));
        prefetch<WidthTile>(arrays.values, segment.tokens(turn + 1, first_width));
        if constexpr (kLoadsPartner) prefetch<WidthTile>(arrays.partner, segment.tokens(turn + 1, first_width));
      }
      if (turn < 0) continue;
      // In the order that the readers release them.
      if constexpr (kLoadsKeys) fill(keys, turn, arrays.keys, segment.tokens(turn, first_depth));
      fill(queries, turn, arrays.queries, segment.tokens(turn, first_depth));
      fill(values, turn, arrays.values, segment.tokens(turn, first_width));
      if constexpr (kLoadsPartner) fill(partner, turn, arrays.partner, segment.tokens(turn, first_width));
    }
  }

  INLINE Position band_position(int band) const { return segment.state(first_width + band * kTileRows, first_depth); }

  INLINE void carry_state() const {
    // The tangent is the state's derivative through the carry factors of this segment alone.
    Accumulator<kDepth> state[kBands], tangent[kBands];
    float share = 0.f;
    UNROLL for (int band = 0; band < kBands; ++band) {
      state[band].read(job.entering, band_position(band));
      tangent[band].clear();
    }
    wait_for_powers();
    KEEP_ROLLED for (int turn = 0; turn < segment.chunks; ++turn) {
      const int length = segment.chunk(turn).length;
      states.wait_until_empty(turn);
      UNROLL for (int band = 0; band < kBands; ++band) write_tile(states[turn], band * kTileRows, state[band]);
      ptx::fence_shared_stores();
      states.publish(turn);

      if constexpr (kCarryTerm) share += advance_tangent(tangent, state, turn, length);
      if (turn + 1 == segment.chunks && !job.leaving.exists()) break;

      keys.wait_until_full(turn);
      values.wait_until_full(turn);
      UNROLL for (int band = 0; band < kBands; ++band) {
        start_state_update<kReverse>(state[band], keys[turn], values[turn], band * kTileRows, powers, length);
      }
      finish_products(state);
      keys.release(turn);
      values.release(turn);
    }
    UNROLL for (int band = 0; band < kBands; ++band) state[band].write(job.leaving, band_position(band));
    if constexpr (kCarryTerm) {
      RowDots dots;
      if (arrays.final_adjoint.exists()) {
        UNROLL for (int band = 0; band < kBands; ++band) {
          state[band].read(arrays.final_adjoint, band_position(band));
          dots.add(state[band], tangent[band]);
        }
      }
      write_share(0, share + dots.total());
    }
    if constexpr (kScoreTerm) write_share(0, 0.f);
  }

  // Returns the tangent's product with what this chunk adds to the state's gradient, and moves it past the chunk.
  INLINE float advance_tangent(Accumulator<kDepth> (&tangent)[kBands], const Accumulator<kDepth> (&state)[kBands],
                               int turn, int length) const {
    RowDots dots;
    queries.wait_until_full(turn);
    partner.wait_until_full(turn);
    if (turn > 0) {
      UNROLL for (int band = 0; band < kBands; ++band) {
        const auto weighted = weighted_columns<false>(partner[turn], band * kTileRows, powers, length);
        UNROLL for (int panel = 0; panel < kDepth / kPanel; ++panel) {
          Accumulator<kPanel> adjoint;
          start_product(adjoint, weighted, columns_of(queries[turn], panel * kPanel));
          finish_products(adjoint);
          dots.add(adjoint, tangent[band].panel(panel));
        }
      }
    }
    queries.release(turn);
    if constexpr (kLoadsPartner) partner.release(turn);
    const float carry = powers.value[kChunk + length], slope = powers.slope[kChunk + length];
    UNROLL for (int band = 0; band < kBands; ++band) {
      UNROLL for (int i = 0; i < kDepth / 2; ++i) tangent[band][i] = fmaf(tangent[band][i], carry, slope * state[band][i]);
    }
    return dots.total();
  }

  INLINE void form_outputs() {
    Writer writer(arena);
    const int output_head = slice / job.width_slices * timeline.heads + segment.head;
    float share = 0.f;
    wait_for_powers();
    KEEP_ROLLED for (int turn = 0; turn < segment.chunks; ++turn) {
      const Chunk chunk = segment.chunk(turn);
      Accumulator<kChunk> scores;
      Accumulator<kWidth> output;
      queries.wait_until_full(turn);
      if constexpr (kLoadsKeys) keys.wait_until_full(turn);
      start_product(scores, rows_of(queries[turn]), rows_of(keys[turn]));
      states.wait_until_full(turn);
      start_product(output, rows_of(queries[turn]), rows_of(states[turn]));

      finish_products<1>(scores);
      if constexpr (kLoadsKeys) keys.release(turn);
      if constexpr (kScoreTerm) share += score_term(scores, turn);
      const auto mask = ChunkPowers::by_lag<kReverse>(powers.mask);
      UNROLL for (int i = 0; i < scores.kCount; ++i) scores[i] = masked(scores[i], mask(row_offset(i) - column_offset(i)));
      const Fragments<Format, kChunk> weights(scores);

      finish_products(output);
      queries.release(turn);
      states.release(turn);
      values.wait_until_full(turn);
      if constexpr (kHasDecayTerms) share += state_term(output, turn, chunk.length);

      const auto reading = ChunkPowers::by_distance<kReverse>(powers.value, chunk.length, thread_row());
      const float row_weights[2] = {reading(0), reading(8)};
      start_merged_product(output, weights, columns_of(values[turn]), [&](int i, float from_state, float from_chunk) INLINE_LAMBDA {
        return fmaf(from_state, row_weights[row_half(i)], from_chunk);
      });
      finish_products(output);
      values.release(turn);
      if (arrays.output.matrix.exists()) {
        writer.write(arrays.output, {segment.batch, output_head, chunk.first, first_width}, output, job.adds_to_output);
      }
    }
    if constexpr (kHasDecayTerms) write_share(1, share);
    writer.finish();
  }

  INLINE float score_term(const Accumulator<kChunk>& scores, int turn) const {
    Accumulator<kChunk> pairs;
    values.wait_until_full(turn);
    if constexpr (kLoadsPartner) partner.wait_until_full(turn);
    start_product(pairs, rows_of(partner[turn]), rows_of(values[turn]));
    finish_products(pairs);
    const auto slope = ChunkPowers::by_lag<kReverse>(powers.slope);
    UNROLL for (int i = 0; i < pairs.kCount; ++i) pairs[i] = masked(pairs[i], slope(row_offset(i) - column_offset(i)));
    RowDots dots;
    dots.add(pairs, scores);
    return dots.total();
  }

  INLINE float state_term(const Accumulator<kWidth>& from_state, int turn, int length) const {
    RowDots dots;
    if constexpr (kLoadsPartner) partner.wait_until_full(turn);
    dots.add(from_state, read_tile(rows_of(partner[turn])));
    if constexpr (kLoadsPartner) partner.release(turn);
    const auto slope = ChunkPowers::by_distance<kReverse>(powers.slope, length, thread_row());
    return dots.weighted(slope(0), slope(8));
  }
};
