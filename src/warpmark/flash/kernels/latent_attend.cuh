// MLA whose latent is too wide for one warpgroup's registers. The leader forms the weights and sums the first half of
// the columns, and the follower sums the second.
#pragma once

#include "flash/kernels/attender.cuh"

// The follower gets a block's weights only once the next block's scores are under way, so that its product runs beside
// the leader's softmax. Shared memory holds two blocks, whose halves come and go on their own.
template <class Config> struct LatentAttend : Attender<Config> {
  using Base = Attender<Config>;
  using typename Base::Params, typename Base::Format, typename Base::Scores, typename Base::Weights;
  using Base::kKeys, Base::kWidth, Base::feed, Base::item_turn, Base::block_turn, Base::key, Base::softmax, Base::output;
  using Base::factors, Base::open_item, Base::is_last_block, Base::weigh, Base::finish_item;
  using Half = SharedTile<Format, kTileRows, kWidth>;

  struct SharedRow {
    RowTotals totals;
    float decay;
  };

  const Ring<SharedTile<Format, kTileRows, kKeys>, 1> shared_weights;
  SharedRow* const shared_rows;
  bool owes_weights = false;

  INLINE explicit LatentAttend(const Params& p)
      : Base(p), shared_weights(this->arena, kWarpgroupWarps, 1),
        shared_rows(*this->arena.template take_small<SharedRow[kTileRows]>()) {}

  static INLINE void run(const Params& p) { Base::template run_as<LatentAttend>(p); }

  INLINE void compute(int warpgroup) {
    this->first_column = warpgroup * kWidth;
    while (open_item()) {
      RowTotals totals[2] = {};
      output.clear();
      if (warpgroup == 0) lead(totals);
      else follow(totals);
      finish_item(item_turn, totals);
    }
  }

 private:
  INLINE void lead(RowTotals (&totals)[2]) {
    feed.queries.wait_until_full(item_turn);
    KEEP_ROLLED do {
      Scores scores = form_scores();
      weigh(scores);
      if (is_last_block()) totals[0] = softmax.totals(0), totals[1] = softmax.totals(1);
      const Weights weights(scores);
      start_output(weights, {feed.keys[block_turn].base});
      store_weights(weights, totals);
      if (is_last_block()) shared_weights.vacancy(block_turn).publish();
      owes_weights = !is_last_block();
      finish_products(output);
      feed.keys.release(block_turn++);
    } while ((key += kKeys) < this->key_end);
  }

  INLINE Scores form_scores() {
    const auto queries = feed.queries[item_turn];
    Scores scores;
    await_half(feed.keys);
    start_product(scores, factors(queries), factors(feed.keys[block_turn]));
    await_half(feed.values);
    const Half second_half{queries.unswizzled(0, 0, kWidth + Config::kRopeDepth)};
    start_product(scores, rows_of(second_half), rows_of(feed.values[block_turn]), true);
    hand_over();
    finish_products(scores);
    feed.values.release(block_turn);
    if (is_last_block()) feed.queries.release(item_turn);
    return scores;
  }

  // Where memory is the limit, holding the weights back would hold back the next load.
  template <class Halves> INLINE void await_half(const Halves& halves) {
    if (__any_sync(~0u, !halves.is_full(block_turn))) {
      hand_over();
      halves.wait_until_full(block_turn);
    }
  }

  INLINE void hand_over() {
    if (owes_weights) shared_weights.vacancy(block_turn - 1).publish();
    owes_weights = false;
  }

  INLINE void store_weights(const Weights& weights, const RowTotals (&totals)[2]) {
    shared_weights.vacancy(block_turn).wait();
    weights.store_warp_rows(shared_weights[block_turn], warp_in_group() * 16, 0);
    UNROLL for (int half = 0; half < 2; ++half) {
      if (thread_column() == 0) shared_rows[thread_row() + 8 * half] = {totals[half], softmax.decay[half]};
    }
  }

  INLINE void follow(RowTotals (&totals)[2]) {
    KEEP_ROLLED do {
      feed.values.wait_until_full(block_turn);
      shared_weights.wait_until_full(block_turn);
      const Weights weights(rows_of(shared_weights[block_turn]));
      UNROLL for (int half = 0; half < 2; ++half) {
        totals[half] = shared_rows[thread_row() + 8 * half].totals;
        softmax.decay[half] = shared_rows[thread_row() + 8 * half].decay;
      }
      softmax.has_decayed = __any_sync(~0u, softmax.decay[0] != 1.f || softmax.decay[1] != 1.f);
      shared_weights.release(block_turn);
      start_output(weights, feed.values[block_turn]);
      finish_products(output);
      feed.values.release(block_turn++);
    } while ((key += kKeys) < this->key_end);
  }

  INLINE void start_output(const Weights& weights, Half values) {
    if (softmax.has_decayed) output.scale_rows(softmax.decay);
    start_product(output, weights, columns_of(values), true);
  }
};
