// Dense, paged and MLA attention. Blocks stay resident and draw items from a queue. One warpgroup loads, and
// each of the others keeps the outputs of 64 packed rows.
#pragma once

#include "flash/kernels/feed.cuh"
#include "flash/kernels/stash.cuh"
#include "tiles/multiply.cuh"

// MLA's values are too wide for one warpgroup's registers. With two column groups, the first forms the weights
// and hands them to the second.
template <class Config> struct Attend {
  using Element = typename Config::Element;
  using Params = AttendParams<Config>;
  using Inputs = Feed<Config>;
  using Format = typename Inputs::Format;
  static constexpr int kKeys = Config::kKeys, kWidth = Config::kWidth, kWarpgroups = Inputs::kWarpgroups;
  static constexpr int kThreads = (1 + kWarpgroups) * kWarpgroupThreads;
  static constexpr bool kSharesWeights = Config::kColumnGroups > 1;
  static constexpr bool kOverlaps = HOPPER && Format::kParts == 1 && !Config::kSliced && !Config::kValueIsKey;
  static constexpr int kLoaderRegisters = Format::kParts > 1 ? 88 : kWarpgroups > 2 ? 32 : 56;
  static constexpr int kRegisters = ((kWarpgroups > 2 ? 512 : 504) - kLoaderRegisters) / kWarpgroups / 8 * 8;
  using Scores = Accumulator<kKeys>;
  using Weights = Fragments<Format, kKeys>;
  static constexpr int kDepth = Config::kDepth + Config::kRopeDepth;
  using Queries = typename Choose<Config::kHoldsQueries, Fragments<Format, kDepth>,
                                  Operand<SharedTile<Format, Config::kRows, kDepth>, false>>::Type;

  struct SharedRow {
    RowTotals totals;
    float decay;
  };

  const Params& p;
  SharedArena arena;
  const Inputs feed;
  const Ring<typename Choose<kSharesWeights, SharedTile<Format, kTileRows, kKeys>, NoTile>::Type, 1> shared_weights;
  SharedRow* const shared_rows;

  int warpgroup, first_row, first_column;
  u32 item_turn = ~0u, block_turn = 0;
  int key = 0, key_end = 0, shared_end, visible_end[2];
  Softmax softmax;
  Accumulator<kWidth> output;

  INLINE explicit Attend(const Params& p)
      : p(p),
        feed(p, arena),
        shared_weights(arena, kWarpgroupWarps, 1),
        shared_rows(*arena.take_small<SharedRow[kTileRows]>()) {}

  static INLINE void run(const Params& p) {
    Attend block(p);
    begin_work();
    const int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
      ptx::set_register_count<kLoaderRegisters, kThreads>();
      block.feed.run();
    } else {
      ptx::set_register_count<kRegisters, kThreads>();
      block.warpgroup = warpgroup - 1;
      block.first_row = kSharesWeights ? 0 : block.warpgroup * kTileRows;
      block.first_column = kSharesWeights ? block.warpgroup * kWidth : 0;
      if constexpr (kOverlaps) block.run_overlapped();
      else block.run_in_order();
    }
  }

 private:
  template <class Tile> static INLINE auto factors(Tile tile, int first_row = 0) {
    return rows_of(tile.template first_columns<kDepth>(), first_row);
  }

  // A block's scores and the block before's outputs are on the tensor cores together, and the softmax runs beside
  // the second. The pipeline runs on across items. Its first and last products work on stale tiles and are dropped.
  INLINE void run_overlapped() {
    Queries queries(factors(feed.queries[0]));
    Scores scores;
    scores.clear();
    output.clear();
    softmax.reset();
    Turns<kWarpgroups> turns;
    turns.begin(warpgroup);
    KEEP_ROLLED for (;; ++block_turn, key += kKeys) {
      Weights weights(scores);
      pin(weights);  // or they would be rounded during this warpgroup's turn
      const Softmax before = softmax;
      const bool opens = key >= key_end, is_live = !opens || open_item();
      if (opens && is_live) queries = take_queries(item_turn);
      if (is_live) feed.keys.wait_until_full(block_turn);
      turns.take();
      start_product(scores, queries, factors(feed.keys[block_turn]));
      if (block_turn > 0) feed.values.wait_until_full(block_turn - 1);
      start_product(output, weights, columns_of(feed.values[block_turn - (block_turn > 0)]), true);
      turns.pass();

      finish_products<1>(scores);
      feed.keys.release(block_turn);
      if (!Queries::kInRegisters && is_last_block()) feed.queries.release(item_turn);
      weigh(scores);
      // Each branch waits for itself, or ptxas would move the wait ahead of the exponentials.
      if (opens) {
        const RowTotals totals[2] = {before.totals(0), before.totals(1)};
        finish_products(output);
        if (block_turn > 0) {
          feed.values.release(block_turn - 1);
          finish_item(item_turn - 1, totals);
        }
        if (!is_live) return;
        output.clear();
      } else {
        finish_products(output);
        feed.values.release(block_turn - 1);
        if (softmax.has_decayed) output.scale_rows(softmax.decay);
      }
    }
  }

  INLINE Queries take_queries(u32 turn) const {
    feed.queries.wait_until_full(turn);
    const Queries queries(factors(feed.queries[turn], first_row));
    if constexpr (Queries::kInRegisters) feed.queries.release(turn);
    return queries;
  }

  INLINE void run_in_order() {
    while (open_item()) {
      RowTotals totals[2] = {};
      const Queries queries =
          first_column == 0 && !Config::kSliced ? take_queries(item_turn) : Queries(factors(feed.queries[0]));
      output.clear();
      KEEP_ROLLED do {
        const Weights weights = first_column == 0 ? form_weights(queries, totals) : receive_weights(totals);
        if constexpr (Config::kStashes) add_to_stash(weights, totals);
        else if constexpr (Config::kValueIsKey) add_values(weights, feed.keys, block_turn, totals);
        else add_values(weights, feed.values, block_turn, totals);
        ++block_turn, key += kKeys;
      } while (key < key_end);
      if constexpr (Config::kStashes) feed.items.release(item_turn);
      else finish_item(item_turn, totals);
    }
  }

  INLINE void add_to_stash(const Weights& weights, const RowTotals (&totals)[2]) {
    const Item& item = feed.item(item_turn);
    const Stash stash(p.stashes, blockIdx.x);
    const bool has_rows = first_row + warp_in_group() * 16 < item.packed_count;
    KEEP_ROLLED for (int slice = 0; slice < feed.value_slices(); ++slice) {
      output.clear();
      if (has_rows && key > item.key_begin) stash.get(slice * kWidth, output);
      add_values(weights, feed.values, block_turn * feed.value_slices() + slice, totals);
      if (is_last_block()) write_results(item, slice * kWidth, totals);
      else if (has_rows) stash.put(slice * kWidth, output);
    }
  }

  template <class ValueRing>
  INLINE void add_values(const Weights& weights, const ValueRing& values, u32 turn, const RowTotals (&totals)[2]) {
    if (!Config::kValueIsKey) values.wait_until_full(turn);
    const auto columns = columns_of(values[turn], first_column);
    if constexpr (Format::kParts == 1) {
      if (softmax.has_decayed) output.scale_rows(softmax.decay);
      start_product(output, weights, columns, true);
    } else {
      start_merged_product(output, weights, columns, [&](int i, float sum, float product) INLINE_LAMBDA {
        return fmaf(sum, softmax.decay[row_half(i)], product);
      });
    }
    if (kSharesWeights && first_column == 0) share_weights(weights, totals);
    finish_products(output);
    values.release(turn);
  }

  INLINE Weights form_weights(const Queries& queries, RowTotals (&totals)[2]) {
    Scores scores;
    if constexpr (Config::kSliced) {
      scores.clear();
      KEEP_ROLLED for (u32 turn = block_turn * feed.slices(); turn < (block_turn + 1) * feed.slices(); ++turn) {
        feed.keys.wait_until_full(turn);
        start_sum(scores, take_queries(turn), factors(feed.keys[turn]));
        finish_products(scores);
        feed.keys.release(turn);
        feed.queries.release(turn);
      }
    } else {
      feed.keys.wait_until_full(block_turn);
      start_product(scores, queries, factors(feed.keys[block_turn]));
      finish_products(scores);
      if (!Config::kValueIsKey) feed.keys.release(block_turn);
      if (!Queries::kInRegisters && is_last_block()) feed.queries.release(item_turn);
    }
    weigh(scores);
    if (is_last_block()) totals[0] = softmax.totals(0), totals[1] = softmax.totals(1);
    return Weights(scores);
  }

  INLINE void share_weights(const Weights& weights, const RowTotals (&totals)[2]) {
    if constexpr (kSharesWeights) {
      shared_weights.vacancy(block_turn).wait();
      weights.store_warp_rows(shared_weights[block_turn], warp_in_group() * 16, 0);
      UNROLL for (int half = 0; half < 2; ++half) {
        if (thread_column() == 0) shared_rows[thread_row() + 8 * half] = {totals[half], softmax.decay[half]};
      }
      shared_weights.vacancy(block_turn).publish();
    }
  }

  INLINE Weights receive_weights(RowTotals (&totals)[2]) {
    if constexpr (kSharesWeights) {
      feed.keys.wait_until_full(block_turn);
      shared_weights.wait_until_full(block_turn);
      const Weights weights(rows_of(shared_weights[block_turn]));
      UNROLL for (int half = 0; half < 2; ++half) {
        totals[half] = shared_rows[thread_row() + 8 * half].totals;
        softmax.decay[half] = shared_rows[thread_row() + 8 * half].decay;
      }
      softmax.has_decayed = __any_sync(~0u, softmax.decay[0] != 1.f || softmax.decay[1] != 1.f);
      shared_weights.release(block_turn);
      return weights;
    } else {
      __builtin_unreachable();
    }
  }

  // Returns whether there is another item.
  INLINE bool open_item() {
    feed.items.wait_until_full(++item_turn);
    const Item& item = feed.item(item_turn);
    key = uniform(item.key_begin), key_end = uniform(item.key_end);
    shared_end = p.scale.sign > 0.f ? uniform(item.shared_end) : 0;
    UNROLL for (int half = 0; half < 2; ++half)
      visible_end[half] = p.work.row(item, first_row + thread_row() + 8 * half).visible_end;
    softmax.reset();
    return uniform(item.packed_count) > 0;
  }

  INLINE bool is_last_block() const { return key + kKeys >= key_end; }

  INLINE void weigh(Scores& scores) {
    if (key + kKeys > shared_end) {
      const auto visible = [&](int half) INLINE_LAMBDA {
        return greater(lesser(visible_end[half], key_end), key) - key;
      };
      Softmax::mask(scores, {visible(0), visible(1)}, p.scale);
    }
    softmax.absorb<(Format::kParts > 1)>(scores, p.scale);
  }

  INLINE void finish_item(u32 turn, const RowTotals (&totals)[2]) {
    const Item item = feed.item(turn);
    feed.items.release(turn);
    write_results(item, first_column, totals);
  }

  // `column` counts within the item's slice.
  INLINE void write_results(const Item& item, int column, const RowTotals (&totals)[2]) {
    const Results<Element>& results = p.results;
    const int index = first_row + thread_row();
    // The first two lanes of a row's four write the totals of the upper and the lower row.
    const bool is_lower = lane_index() % 2, writes_totals = column == 0 && lane_index() % 4 < 2;
    const RowTotals own = is_lower ? totals[1] : totals[0];
    if (uniform(item.slot) >= 0) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const Position at{item.slot, 0, index + 8 * half, column};
        scatter_row(only_if(at.row < item.packed_count, results.partial_outputs.from(at)), output, half);
      }
      if (writes_totals)
        *reinterpret_cast<RowTotals*>(results.partial_totals.from({item.slot, 0, index + 8 * is_lower, 0}).corner) =
            own;
      return;
    }
    const QueryRow rows[2] = {p.work.row(item, index), p.work.row(item, index + 8)};
    output.scale_rows({totals[0].normaliser(), totals[1].normaliser()});
    UNROLL for (int half = 0; half < 2; ++half) {
      const Position at = rows[half].at.moved(0, item.value_slice * Inputs::kValueColumns + column);
      scatter_row(only_if(rows[half].exists, results.output.from(at)), output, half);
    }
    const QueryRow row = is_lower ? rows[1] : rows[0];
    if (writes_totals && row.exists && item.value_slice == 0)
      *results.lse.from(row.at).corner = own.lse<Element>(p.scale);
  }
};
