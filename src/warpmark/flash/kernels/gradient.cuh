// Either pass of attention's backward, with 64 rows of the tile to a warpgroup.
#pragma once

#include "flash/kernels/visitor.cuh"
#include "tiles/multiply.cuh"

// kFormsScoring asks for the gradient of the tile's factor of the scores, and kFormsValues for that of the values.
// With kValueIsKey their sum is one result. With kSliced the depth does not fit: both sides pass through their
// rings a slice at a time, and then the block's slice for the results follows.
template <class Config> struct Gradient {
  using Element = typename Config::Element;
  using Params = GradientParams<Config>;
  static constexpr int kRows = Config::kRows, kBlock = Config::kKeys, kDepth = Config::kDepth, kWidth = Config::kWidth;
  static constexpr int kWarpgroups = kRows / kTileRows, kThreads = (1 + kWarpgroups) * kWarpgroupThreads;
  static constexpr bool kSliced = Config::kSliced, kFormsScoring = Config::kFormsScoring,
                        kFormsValues = Config::kFormsValues;
  using Feed = VisitFeed<Config, kWarpgroups, Config::kStages>;
  using Format = typename Feed::Format;
  using Scores = Accumulator<kBlock>;
  static constexpr bool kSumsWeights = Feed::kNormalises && !Config::kKeyPass;
  // Subtracting delta afterwards would hold a block's deltas in registers, but split products must start from zero.
  static constexpr bool kStartsFromDelta = kFormsScoring && !kSliced && Format::kParts == 1;

  // A stage holds a side's two factors, one after the other.
  template <int kHeight> using Stage = SharedTile<Format, kHeight, 2 * kDepth>;
  template <class Tile> static INLINE SharedTile<Format, Tile::kRows, kDepth> scoring(Tile stage) {
    return {stage.base};
  }
  template <class Tile> static INLINE auto mixing(Tile stage) { return scoring(Tile{stage.base + Tile::kBytes / 2}); }

  const Params& p;
  SharedArena arena;
  const Feed feed;
  const Ring<Stage<kRows>, Config::kTileStages> tiles;
  const Ring<Stage<kBlock>, Config::kStages> blocks;
  u32 tile_turn = 0, block_turn = 0;
  Turns<kSliced ? 1 : kWarpgroups> turns;
  float weight_sums[2];
  Accumulator<kWidth> grad_scoring, grad_values;

  INLINE explicit Gradient(const Params& p)
      : p(p), feed(p, arena), tiles(arena, kWarpgroupWarps, kWarpgroups), blocks(arena, kWarpgroupWarps, kWarpgroups) {}

  static INLINE void run(const Params& p) { run_gradient<Gradient>(p); }

  INLINE void load() {
    feed.template run<!kSliced>(
        [&](const Visit& visit, const QueryRow& row) INLINE_LAMBDA {
          KEEP_ROLLED for (int slice = 0; kSliced && slice < p.depth_slices; ++slice) {
            load_tile(visit, slice);
            load_block({row}, slice);
          }
          load_block(feed.with_facts(row), kSliced ? visit.rows.value_slice : 0);
        },
        [&](const Visit& visit) INLINE_LAMBDA {
          if (!kSliced) load_tile(visit, 0);
        });
  }

  INLINE void compute(int warpgroup) {
    Visitor<Feed> visitor{feed, warpgroup * kTileRows};
    turns.begin(warpgroup);
    clear_results();
    visitor.run([&](const Visit& visit, BlockPlace place) INLINE_LAMBDA { add_block(visitor, visit, place); },
                [&](const Visit& visit) INLINE_LAMBDA { write_results(visitor, visit); });
  }

 private:
  // The part and first column that a slice of the depth comes from.
  INLINE Part part_of(int slice) const { return kSliced && slice >= p.first_rope_slice ? kRope : kScoring; }
  INLINE int column_of(int slice, int width) const {
    return (part_of(slice) == kRope ? slice - p.first_rope_slice : slice) * width;
  }

  // Rolled, or the addresses of both factors would outgrow the loader's registers.
  template <class Gather, class Tile>
  INLINE void gather(Tile stage, const TiledMatrix<Element>* side, Position at, bool exists, int slice) const {
    KEEP_ROLLED for (int factor = 0; factor < 2; ++factor) {
      const int part = factor ? kMixing : part_of(slice), column = factor ? slice * kDepth : column_of(slice, kDepth);
      Gather::template load<kDepth, 2>(stage, 0, factor * kDepth,
                                       only_if(exists, side[part].from(at.moved(0, column))));
    }
  }

  INLINE void load_tile(const Visit& visit, int slice) {
    const KeyRow row = feed.resident_row(visit, Feed::TileGather::row());
    tiles.vacancy(tile_turn).wait();
    gather<typename Feed::TileGather>(tiles[tile_turn], p.resident, row.at, row.is_live, slice);
    Feed::TileGather::publish(tiles.vacancy(tile_turn++));
  }

  INLINE void load_block(const typename Feed::StreamedRow& streamed, int slice) {
    blocks.vacancy(block_turn).wait();
    gather<typename Feed::BlockGather>(blocks[block_turn], p.streamed, streamed.row.at, streamed.row.exists, slice);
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

    const int first_column = kSliced || kWidth == kDepth ? 0 : uniform(visit.rows.value_slice) * kWidth;
    if (kFormsValues)
      start_sum(grad_values, Fragments<Format, kBlock>(weights), columns_of(mixing(block), first_column));
    if (kFormsScoring)
      start_sum(grad_scoring, Fragments<Format, kBlock>(grad_scores), columns_of(scoring(block), first_column));
    if (kFormsValues) finish_products(grad_values);
    if (kFormsScoring) finish_products(grad_scoring);
    blocks.release(block_turn++);
  }

  INLINE void write_results(const Visitor<Feed>& visitor, const Visit& visit) {
    const int slice = visit.rows.value_slice;
    UNROLL for (int half = 0; half < 2; ++half) {
      const KeyRow row = visitor.row(visit, half);
      float factor = p.scale;
      if constexpr (kSumsWeights) {
        const float sum = sum_over_row(weight_sums[half]), normaliser = sum == 0.f ? 0.f : 1.f / sum;
        if (row.exists && slice == 0 && thread_column() == 0) *p.normalisers.from(row.at).corner = normaliser;
        factor *= normaliser;
      }
      // Adding +0 turns a -0 into +0.
      UNROLL for (int i = 0; i < grad_scoring.kCount; ++i) {
        if (row_half(i) != half) continue;
        if (kFormsValues) grad_values[i] += 0.f;
        if (kFormsScoring) grad_scoring[i] = fmaf(grad_scoring[i], factor, Config::kValueIsKey ? grad_values[i] : 0.f);
      }
      if (kFormsScoring) visitor.write(p.results[part_of(slice)], row, column_of(slice, kWidth), grad_scoring, half);
      if (kFormsValues && !Config::kValueIsKey)
        visitor.write(p.results[kMixing], row, slice * kWidth, grad_values, half);
    }
    clear_results();
  }

  INLINE void clear_results() {
    grad_scoring.clear(), grad_values.clear();
    weight_sums[0] = weight_sums[1] = 0.f;
  }
};
