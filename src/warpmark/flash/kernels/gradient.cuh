// Either pass of attention's backward, with 64 rows of the tile to a warpgroup.
#pragma once

#include "flash/kernels/factor_load.cuh"
#include "flash/kernels/visitor.cuh"
#include "tiles/multiply.cuh"

// kFormsScoring asks for the gradient of the tile's factor of the scores, and kFormsValues for that of the values.
// With kValueIsKey their sum is one result. With kSliced the depth does not fit: both sides pass through their
// rings a slice at a time, and then the block's slice for the results follows. In 16-bit types each slice of the results
// is a tile of its own, which forms the scores again. float32's products cost six times as much, so there a tile takes
// every slice, and stashes their sums from one block to the next.
template <class Config> struct Gradient {
  using Element = typename Config::Element;
  using Params = GradientParams<Config>;
  static constexpr int kRows = Config::kRows, kBlock = Config::kKeys, kDepth = Config::kDepth;
  static constexpr int kPadded = whole_panels(kDepth);
  static constexpr int kWarpgroups = kRows / kTileRows, kThreads = (1 + kWarpgroups) * kWarpgroupThreads;
  static constexpr bool kSliced = Config::kSliced, kFormsScoring = Config::kFormsScoring,
                        kFormsValues = Config::kFormsValues;
  using Feed = VisitFeed<Config, kWarpgroups, Config::kStages>;
  using Format = typename Feed::Format;
  using Scores = Accumulator<kBlock>;
  using Weights = Fragments<Format, kBlock>;
  static constexpr bool kStashes = kSliced && Format::kParts > 1;
  static constexpr bool kSumsWeights = Feed::kNormalises && !Config::kKeyPass;
  // Subtracting delta afterwards would hold a block's deltas in registers, but split products must start from zero.
  static constexpr bool kStartsFromDelta = kFormsScoring && !kSliced && Format::kParts == 1;

  // A stage holds a side's two factors, one after the other.
  template <int kHeight> using Stage = SharedTile<Format, kHeight, 2 * kPadded>;
  template <class Tile> static INLINE auto scoring(Tile stage) { return stage.template first_columns<kDepth>(); }
  template <class Tile> static INLINE auto mixing(Tile stage) { return scoring(Tile{stage.base + Tile::kBytes / 2}); }

  using ScoreFactors = Factors<0, 1 + kFormsScoring>;
  using ResultFactors = Factors<kSliced && !kFormsScoring, 1 + (!kSliced || kFormsValues)>;

  // A stash has the weights' sums, and then each slice's results.
  using WeightSums = Accumulator<8>;
  static INLINE int scoring_place(int slice) {
    return WeightSums::kColumns + kStashes * slice * (kFormsScoring + kFormsValues) * kPadded;
  }
  static INLINE int values_place(int slice) { return scoring_place(slice) + kFormsScoring * kPadded; }

  const Params& p;
  SharedArena arena;
  const Feed feed;
  const Ring<Stage<kRows>, Config::kTileStages> tiles;
  const Ring<Stage<kBlock>, Config::kStages> blocks;
  u32 tile_turn = 0, block_turn = 0;
  Turns<kSliced ? 1 : kWarpgroups> turns;
  bool has_stashed;
  WeightSums weight_sums;
  Accumulator<kDepth> grad_scoring, grad_values;

  INLINE explicit Gradient(const Params& p)
      : p(p), feed(p, arena), tiles(arena, kWarpgroupWarps, kWarpgroups), blocks(arena, kWarpgroupWarps, kWarpgroups) {}

  static INLINE void run(const Params& p) { run_gradient<Gradient>(p); }

  INLINE void load() {
    feed.template run<!kSliced>(
        [&](const Visit& visit, int, const QueryRow& row, const QueryRow& ahead) INLINE_LAMBDA {
          const auto streamed = feed.with_facts(row);
          KEEP_ROLLED for (int slice = 0; kSliced && slice < p.depth_slices; ++slice) {
            const auto tile = start_tile(visit, slice);
            const auto block = start_block<ScoreFactors>(row, slice);
            put_tile(tile);
            put_block(block, {row});
          }
          for_result_slices(visit, [&](int slice) INLINE_LAMBDA {
            put_block(start_block<ResultFactors>(row, slice), streamed);
          });
          if (!kSliced) prefetch(ahead);
        },
        [&](const Visit& visit) INLINE_LAMBDA {
          if (!kSliced) put_tile(start_tile(visit, 0));
        });
  }

  INLINE void compute(int warpgroup) {
    Visitor<Feed> visitor{feed, warpgroup * kTileRows};
    turns.begin(warpgroup);
    clear_results();
    visitor.run([&](const Visit& visit, BlockPlace place) INLINE_LAMBDA { add_block(visitor, visit, place); },
                [&](const Visit& visit) INLINE_LAMBDA { finish_tile(visitor, visit), clear_results(); });
  }

 private:
  template <class Action> INLINE void for_result_slices(const Visit& visit, Action action) const {
    if constexpr (kStashes) {
      KEEP_ROLLED for (int slice = 0; slice < p.result_slices; ++slice) action(slice);
    } else {
      action(kSliced ? visit.rows.value_slice : 0);
    }
  }

  INLINE void prefetch(const QueryRow& row) const {
    KEEP_ROLLED for (int part = kScoring; part <= kMixing; part += kMixing)
      Feed::BlockGather::prefetch(only_if(row.exists, p.streamed[part].from(row.at)));
  }

  INLINE auto start_tile(const Visit& visit, int slice) const {
    const KeyRow row = feed.resident_row(visit, Feed::TileGather::row());
    return FactorLoad<Config, typename Feed::TileGather, ScoreFactors>(p, p.resident, row.at, row.is_live, slice);
  }

  template <class Factors> INLINE auto start_block(const QueryRow& row, int slice) const {
    return FactorLoad<Config, typename Feed::BlockGather, Factors>(p, p.streamed, row.at, row.exists, slice);
  }

  template <class Load> INLINE void put_tile(const Load& load) {
    tiles.vacancy(tile_turn).wait();
    load.put(tiles[tile_turn]);
    Feed::TileGather::publish(tiles.vacancy(tile_turn++));
  }

  template <class Load> INLINE void put_block(const Load& load, const typename Feed::StreamedRow& streamed) {
    blocks.vacancy(block_turn).wait();
    load.put(blocks[block_turn]);
    feed.note(block_turn, streamed);
    Feed::BlockGather::publish(blocks.vacancy(block_turn++));
  }

  INLINE void add_block(const Visitor<Feed>& visitor, const Visit& visit, BlockPlace place) {
    Scores weights, grad_scores;
    if constexpr (kSliced) {
      weights.clear(), grad_scores.clear();
      KEEP_ROLLED for (int slice = 0; slice < p.depth_slices; ++slice) {
        tiles.wait_until_full(tile_turn);
        blocks.wait_until_full(block_turn);
        start_sum(weights, rows_of(scoring(tiles[tile_turn]), visitor.first_row), rows_of(scoring(blocks[block_turn])));
        if (kFormsScoring)
          start_sum(grad_scores, rows_of(mixing(tiles[tile_turn]), visitor.first_row),
                    rows_of(mixing(blocks[block_turn])));
        finish_products(weights, grad_scores);
        tiles.release(tile_turn++);
        blocks.release(block_turn++);
      }
    }
    blocks.wait_until_full(block_turn);
    const auto block = blocks[block_turn];
    const auto& facts = feed.facts(block_turn);
    if constexpr (kSliced) {
      visitor.to_weights(weights, facts);
    } else {
      if constexpr (kStartsFromDelta) {
        UNROLL for (int i = 0; i < grad_scores.kCount; ++i) grad_scores[i] = -visitor.delta_of(i, facts);
        pin(grad_scores);
      }
      tiles.wait_until_full(tile_turn);
      turns.take();
      start_product(weights, rows_of(scoring(tiles[tile_turn]), visitor.first_row), rows_of(scoring(block)));
      if (kFormsScoring) {
        start_product(grad_scores, rows_of(mixing(tiles[tile_turn]), visitor.first_row), rows_of(mixing(block)),
                      kStartsFromDelta);
      }
      turns.pass();
      finish_products<kFormsScoring>(weights);
      visitor.to_weights(weights, facts);
      // Each branch waits for itself, or ptxas would move the wait ahead of the exponentials.
      if (place.ends_tile) {
        __syncwarp();
        if (kFormsScoring) finish_products(grad_scores);
        tiles.release(tile_turn++);
      } else if (kFormsScoring) {
        finish_products(grad_scores);
      }
    }
    if constexpr (kFormsScoring) {
      UNROLL for (int i = 0; i < weights.kCount; ++i) {
        grad_scores[i] = weights[i] * (grad_scores[i] - (kStartsFromDelta ? 0.f : visitor.delta_of(i, facts)));
      }
    }
    visitor.hide(visit, place, facts, weights, grad_scores);
    if constexpr (kSumsWeights) {
      float sums[2] = {};
      UNROLL for (int i = 0; i < weights.kCount; ++i) sums[row_half(i)] += weights[i];
      weight_sums[0] += sums[0], weight_sums[1] += sums[1];
    }

    if constexpr (kStashes) return add_to_stash(visit, Weights(weights), Weights(grad_scores));
    if (kFormsValues) start_values(Weights(weights));
    if constexpr (kFormsScoring) {
      const Weights rounded(grad_scores);
      start_scoring(rounded);
      if constexpr (Config::kKeepsScores) {
        UNROLL for (int half = 0; half < 2; ++half) {
          if (!kSliced || visit.rows.value_slice == 0) visitor.keep(visit, place, rounded, half);
        }
      }
    }
    finish_block();
  }

  INLINE void start_values(const Weights& weights) {
    start_sum(grad_values, weights, columns_of(mixing(blocks[block_turn])));
  }
  INLINE void start_scoring(const Weights& grad_scores) {
    start_sum(grad_scoring, grad_scores, columns_of(scoring(blocks[block_turn])));
  }
  INLINE void finish_block() {
    if (kFormsValues) finish_products(grad_values);
    if (kFormsScoring) finish_products(grad_scoring);
    blocks.release(block_turn++);
  }

  INLINE void add_to_stash(const Visit& visit, const Weights& weights, const Weights& grad_scores) {
    const Stash stash = p.shares.stash(visit.slot);
    for_result_slices(visit, [&](int slice) INLINE_LAMBDA {
      grad_scoring.clear(), grad_values.clear();
      if (has_stashed && kFormsScoring) stash.get(scoring_place(slice), grad_scoring);
      if (has_stashed && kFormsValues) stash.get(values_place(slice), grad_values);
      blocks.wait_until_full(block_turn);
      if (kFormsValues) start_values(weights);
      if (kFormsScoring) start_scoring(grad_scores);
      finish_block();
      put_results(stash, slice);
    });
    has_stashed = true;
  }

  INLINE void put_results(const Stash& stash, int slice) const {
    if (kFormsScoring) stash.put(scoring_place(slice), grad_scoring);
    if (kFormsValues) stash.put(values_place(slice), grad_values);
  }

  INLINE void finish_tile(const Visitor<Feed>& visitor, const Visit& visit) {
    const int slot = uniform(visit.slot);
    if (!kStashes && slot < 0)
      return write_results(visitor, visit, kSliced ? visit.rows.value_slice : 0, 0, grad_scoring, grad_values);
    if (slot >= 0) {
      if (kSumsWeights) p.shares.stash(slot).put(0, weight_sums);
      if (!kStashes) put_results(p.shares.stash(slot), 0);
      if (!p.shares.is_last(slot)) return;
      if (kSumsWeights) weight_sums = p.shares.template total<WeightSums::kColumns>(slot, 0);
    }
    for_result_slices(visit, [&](int slice) INLINE_LAMBDA {
      KEEP_ROLLED for (int column = 0; column < kDepth; column += kPanel) {
        Accumulator<kPanel> scoring_sums, value_sums;
        if (kFormsScoring) scoring_sums = p.shares.total(slot, scoring_place(slice) + column);
        if (kFormsValues) value_sums = p.shares.total(slot, values_place(slice) + column);
        write_results(visitor, visit, slice, column, scoring_sums, value_sums);
      }
    });
  }

  template <class Sums>
  INLINE void write_results(const Visitor<Feed>& visitor, const Visit& visit, int slice, int column, Sums& scoring_sums,
                            Sums& value_sums) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const KeyRow row = visitor.row(visit, half);
      float factor = p.scale;
      if constexpr (kSumsWeights) {
        const float sum = sum_over_row(weight_sums[half]), normaliser = sum == 0.f ? 0.f : 1.f / sum;
        if (row.exists && slice == 0 && thread_column() == 0) *p.normalisers.from(row.at).corner = normaliser;
        factor *= normaliser;
      }
      // Adding +0 turns a -0 into +0.
      UNROLL for (int i = 0; i < Sums::kCount; ++i) {
        if (row_half(i) != half) continue;
        if (kFormsValues) value_sums[i] += 0.f;
        if (kFormsScoring) scoring_sums[i] = fmaf(scoring_sums[i], factor, Config::kValueIsKey ? value_sums[i] : 0.f);
      }
      const auto [part, first_column] = p.place_of(slice);
      if (kFormsScoring) visitor.write(p.results[part], row, first_column + column, scoring_sums, half);
      if (kFormsValues && !Config::kValueIsKey)
        visitor.write(p.results[kMixing], row, slice * kDepth + column, value_sums, half);
    }
  }

  INLINE void clear_results() {
    grad_scoring.clear(), grad_values.clear(), weight_sums.clear();
    has_stashed = false;
  }
};
