// Dense, paged and MLA attention. Blocks stay resident and draw items from a queue. One warpgroup loads, and
// each of the others keeps the outputs of 64 packed rows.
#pragma once

#include "flash/kernels/attender.cuh"
#include "flash/kernels/stash.cuh"

template <class Config> struct Attend : Attender<Config> {
  using Base = Attender<Config>;
  using typename Base::Params, typename Base::Format, typename Base::Scores, typename Base::Weights;
  using Base::kKeys, Base::kWidth, Base::feed, Base::item_turn, Base::block_turn, Base::key, Base::softmax, Base::output;
  using Base::factors, Base::open_item, Base::is_last_block, Base::weigh, Base::finish_item;
  static constexpr bool kOverlaps = HOPPER && Format::kParts == 1 && !Config::kSliced && !Config::kValueIsKey;
  static constexpr int kDepth = Config::kDepth + Config::kRopeDepth;
  using Queries = typename Choose<Config::kHoldsQueries, Fragments<Format, kDepth>,
                                  Operand<SharedTile<Format, Config::kRows, kDepth>, false>>::Type;

  INLINE explicit Attend(const Params& p) : Base(p) {}

  static INLINE void run(const Params& p) { Base::template run_as<Attend>(p); }

  INLINE void compute(int warpgroup) {
    this->first_row = warpgroup * kTileRows;
    if constexpr (kOverlaps) run_overlapped(warpgroup);
    else run_in_order();
  }

 private:
  // A block's scores and the block before's outputs are on the tensor cores together, and the softmax runs beside
  // the second. The pipeline runs on across items. Its first and last products work on stale tiles and are dropped.
  INLINE void run_overlapped(int warpgroup) {
    Queries queries(factors(feed.queries[0]));
    Scores scores;
    scores.clear();
    output.clear();
    softmax.reset();
    Turns<Base::kWarpgroups> turns;
    turns.begin(warpgroup);
    KEEP_ROLLED for (;; ++block_turn, key += kKeys) {
      Weights weights(scores);
      pin(weights);  // or they would be rounded during this warpgroup's turn
      const Softmax before = softmax;
      const bool opens = key >= this->key_end, is_live = !opens || open_item();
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
    const Queries queries(factors(feed.queries[turn], this->first_row));
    if constexpr (Queries::kInRegisters) feed.queries.release(turn);
    return queries;
  }

  INLINE void run_in_order() {
    while (open_item()) {
      RowTotals totals[2] = {};
      const Queries queries = Config::kSliced ? Queries(factors(feed.queries[0])) : take_queries(item_turn);
      output.clear();
      KEEP_ROLLED do {
        const Weights weights = form_weights(queries, totals);
        if constexpr (Config::kStashes) add_to_stash(weights, totals);
        else if constexpr (Config::kValueIsKey) add_values(weights, feed.keys, block_turn);
        else add_values(weights, feed.values, block_turn);
        ++block_turn, key += kKeys;
      } while (key < this->key_end);
      if constexpr (Config::kStashes) feed.items.release(item_turn), __syncwarp();  // as in write_results
      else finish_item(item_turn, totals);
    }
  }

  INLINE void add_to_stash(const Weights& weights, const RowTotals (&totals)[2]) {
    const Item& item = feed.item(item_turn);
    const Stash stash(this->p.stashes, blockIdx.x);
    const bool has_rows = uniform(this->first_row + warp_in_group() * 16 < item.packed_count);
    const bool has_stashed = has_rows && key > uniform(item.key_begin);
    KEEP_ROLLED for (int slice = 0; slice < feed.value_slices(); ++slice) {
      output.clear();
      if (has_stashed) stash.get(slice * kWidth, output);
      add_values(weights, feed.values, block_turn * feed.value_slices() + slice);
      if (is_last_block()) this->write_results(item, slice * kWidth, totals);
      else if (has_rows) stash.put(slice * kWidth, output);
    }
  }

  template <class ValueRing> INLINE void add_values(const Weights& weights, const ValueRing& values, u32 turn) {
    if (!Config::kValueIsKey) values.wait_until_full(turn);
    const auto columns = columns_of(values[turn]);
    if constexpr (Format::kParts == 1) {
      if (softmax.has_decayed) output.scale_rows(softmax.decay);
      start_product(output, weights, columns, true);
    } else {
      start_merged_product(output, weights, columns, [&](int i, float sum, float product) INLINE_LAMBDA {
        return fmaf(sum, softmax.decay[row_half(i)], product);
      });
    }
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
};
