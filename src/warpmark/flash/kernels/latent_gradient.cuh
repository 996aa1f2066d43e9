// Either pass of the backward for MLA's 512 + 64 columns, whose results take two warpgroups' registers. One
// warpgroup forms the weights and the other their gradient, they trade, and each sums half of the columns.
#pragma once

#include "flash/kernels/visitor.cuh"
#include "tiles/multiply.cuh"

// Shared memory has room for one block only. So it comes and goes in strips of columns, and the next block's
// first strips load while this one's last are still in use.
template <class Config> struct LatentGradient {
  using Element = typename Config::Element;
  using Params = GradientParams<Config>;
  using Feed = VisitFeed<Config, 2, 2>;
  using Format = typename Feed::Format;
  using Gather = typename Feed::BlockGather;
  static constexpr int kThreads = 3 * kWarpgroupThreads, kStripColumns = 128, kStrips = 4,
                       kLatent = kStrips * kStripColumns;
  static constexpr bool kKeyPass = Config::kKeyPass;
  template <int kColumns> using Tile = SharedTile<Format, kTileRows, kColumns>;
  using Strip = Tile<kStripColumns>;
  using Scores = Accumulator<kTileRows>;
  using Weights = Fragments<Format, kTileRows>;

  // The output's gradient is on the queries' side. On the keys' side the latent takes its place.
  static constexpr int kResidentMixing = kKeyPass ? 0 : kLatent + kPanel;

  const Params& p;
  SharedArena arena;
  const Feed feed;
  const Ring<Tile<kResidentMixing + kLatent + (kKeyPass ? kPanel : 0)>, 1> tiles;
  const Ring<Strip, kStrips> scoring, mixing;
  const Ring<Tile<kPanel>, 1> ropes;
  const Tile<2 * kPanel> traded;
  u32 tile_turn = 0, block_turn = 0;
  Accumulator<kStripColumns> grad_latent[2];  // strips `warpgroup` and `warpgroup + 2`
  Accumulator<kPanel> grad_rope;              // in the second warpgroup, whose product is the shorter

  INLINE explicit LatentGradient(const Params& p)
      : p(p), feed(p, arena), tiles(arena, kWarpgroupWarps, 2), scoring(arena, kWarpgroupWarps, 2),
        mixing(kKeyPass ? Ring<Strip, kStrips>(arena, kWarpgroupWarps, 2) : scoring), ropes(arena, kWarpgroupWarps, 2),
        traded{arena.take_tiles(Tile<2 * kPanel>::kBytes)} {}

  static INLINE void run(const Params& p) { run_gradient<LatentGradient>(p); }

  INLINE void load() {
    feed.template run<true>(
        [&](const Visit&, int, const QueryRow& row, const QueryRow&) INLINE_LAMBDA { load_block(feed.with_facts(row)); },
        [&](const Visit& visit) INLINE_LAMBDA { load_tile(feed.resident_row(visit, Gather::row())); });
  }

  INLINE void compute(int warpgroup) {
    Visitor<Feed> visitor{feed, 0};
    clear_results();
    visitor.run(
        [&](const Visit& visit, BlockPlace place) INLINE_LAMBDA { add_block(visitor, visit, place, warpgroup); },
        [&](const Visit& visit) INLINE_LAMBDA { finish_tile(visitor, visit, warpgroup), clear_results(); });
  }

 private:
  template <int kColumns> static INLINE void load_into(const Vacancy& stage, Region<Element> row, int column) {
    row.corner = row.at(0, column), row.columns -= column;
    stage.wait();
    Gather::template load<kColumns>(Tile<kColumns>{stage.tile}, 0, 0, row);
  }

  INLINE void load_block(const typename Feed::StreamedRow& streamed) {
    const auto row_of = [&](int part) INLINE_LAMBDA {
      return only_if(streamed.row.exists, p.streamed[part].from(streamed.row.at));
    };
    const Region<Element> rows[2] = {row_of(kScoring), row_of(kMixing)};
    constexpr int kUnrolled = ALL_ALIGNED ? kStrips : 1;
    UNROLL_BY(kUnrolled) for (int strip = 0; strip < kStrips; ++strip) {
      const Vacancy stage = scoring.vacancy(strip_turn(strip));
      load_into<kStripColumns>(stage, rows[0], strip * kStripColumns);
      if (strip == 0) feed.note(block_turn, streamed);
      Gather::publish(stage);
      if constexpr (kKeyPass) {
        load_into<kStripColumns>(mixing.vacancy(strip_turn(strip)), rows[1], strip * kStripColumns);
        Gather::publish(mixing.vacancy(strip_turn(strip)));
      }
    }
    load_into<kPanel>(ropes.vacancy(block_turn), row_of(kRope), 0);
    Gather::publish(ropes.vacancy(block_turn++));
  }

  INLINE void load_tile(const KeyRow& row) {
    tiles.vacancy(tile_turn).wait();
    KEEP_ROLLED for (int column = 0; column < decltype(tiles[0])::kColumns; column += kPanel) {
      const int part = column < kLatent ? kScoring : column == kLatent ? kRope : kMixing;
      const int first = part == kScoring ? 0 : part == kRope ? kLatent : kResidentMixing;
      Gather::template load<kPanel>(tiles[tile_turn], 0, column,
                                    only_if(row.is_live, p.resident[part].from(row.at.moved(0, column - first))));
    }
    Gather::publish(tiles.vacancy(tile_turn++));
  }

  INLINE u32 strip_turn(int strip) const { return block_turn * kStrips + strip; }
  template <int kColumns> INLINE Tile<kColumns> resident(int column) const {
    return {tiles[tile_turn].unswizzled(0, 0, column)};
  }

  // The first warpgroup's weights, or the second's gradient of them less delta, times the scale.
  INLINE Weights form_half(const Visitor<Feed>& visitor, const Visit& visit, BlockPlace place, int warpgroup) {
    const Ring<Strip, kStrips> strips = warpgroup == 0 ? scoring : mixing;
    Scores sums;
    tiles.wait_until_full(tile_turn);
    UNROLL for (int strip = 0; strip < kStrips; ++strip) {
      strips.wait_until_full(strip_turn(strip));
      start_product(sums, rows_of(resident<kStripColumns>(warpgroup * kResidentMixing + strip * kStripColumns)),
                    rows_of(strips[strip_turn(strip)]), strip > 0);
    }
    ropes.wait_until_full(block_turn);
    finish_products(sums);
    const auto& facts = feed.facts(block_turn);
    if (warpgroup == 0) {
      start_product(sums, rows_of(resident<kPanel>(kLatent)), rows_of(ropes[block_turn]), true);
      finish_products(sums);
      visitor.to_weights(sums, facts);
    } else {
      UNROLL for (int i = 0; i < sums.kCount; ++i) sums[i] = (sums[i] - visitor.delta_of(i, facts)) * p.scale;
    }
    if (place.ends_tile) tiles.release(tile_turn++);
    visitor.hide(visit, place, facts, sums);
    return Weights(sums);
  }

  INLINE void add_block(const Visitor<Feed>& visitor, const Visit& visit, BlockPlace place, int warpgroup) {
    // Neither warpgroup can form its next half before the other has released a strip, and so has read this one.
    form_half(visitor, visit, place, warpgroup).store_warp_rows(traded, warp_in_group() * 16, warpgroup * kPanel);
    ptx::sync_threads(1, 2 * kWarpgroupThreads);
    const Weights weights(rows_of(Tile<kPanel>{traded.base}));
    Weights grad_scores(rows_of(Tile<kPanel>{traded.base + traded.kPanelBytes}));
    UNROLL for (int i = 0; i < Weights::kWords; ++i) {
      grad_scores.words[0][i] = ptx::multiply_pairs<Element>(grad_scores.words[0][i], weights.words[0][i]);
    }

    UNROLL for (int index = 0; index < 2; ++index) {
      release(strip_turn(2 * index + 1 - warpgroup));
      const u32 turn = strip_turn(2 * index + warpgroup);
      if constexpr (kKeyPass) start_product(grad_latent[index], weights, columns_of(mixing[turn]), true);
      start_product(grad_latent[index], grad_scores, columns_of(scoring[turn]), true);
      if (Config::kKeepsScores && index == warpgroup) visitor.keep(visit, place, grad_scores, index);
      finish_products(grad_latent[index]);
      release(turn);
    }
    if (warpgroup == 1) {
      start_product(grad_rope, grad_scores, columns_of(ropes[block_turn]), true);
      finish_products(grad_rope);
    }
    ropes.release(block_turn++);
  }

  INLINE void release(u32 turn) const {
    scoring.release(turn);
    if constexpr (kKeyPass) mixing.release(turn);
  }

  INLINE void finish_tile(const Visitor<Feed>& visitor, const Visit& visit, int warpgroup) {
    const int slot = uniform(visit.slot);
    if (slot < 0) {
      UNROLL for (int index = 0; index < 2; ++index)
        write_result(visitor, visit, kScoring, (2 * index + warpgroup) * kStripColumns, grad_latent[index]);
      if (warpgroup == 1) write_result(visitor, visit, kRope, 0, grad_rope);
      return;
    }
    const Stash stash = p.shares.stash(slot);
    UNROLL for (int index = 0; index < 2; ++index) stash.put(index * kStripColumns, grad_latent[index]);
    stash.put(kLatent / 2, grad_rope);
    if (!p.shares.is_last(slot)) return;
    KEEP_ROLLED for (int place = 0; place < kLatent / 2 + warpgroup * kPanel; place += kPanel) {
      const bool is_rope = place == kLatent / 2;
      const int column = is_rope ? 0 : place + (place / kStripColumns + warpgroup) * kStripColumns;
      write_result(visitor, visit, is_rope ? kRope : kScoring, column, p.shares.total(slot, place));
    }
  }

  template <int kColumns>
  INLINE void write_result(const Visitor<Feed>& visitor, const Visit& visit, Part part, int column,
                           Accumulator<kColumns> sums) const {
    UNROLL for (int i = 0; i < sums.kCount; ++i) sums[i] += 0.f;  // turns a -0 into +0
    UNROLL for (int half = 0; half < 2; ++half) visitor.write(p.results[part], visitor.row(visit, half), column, sums, half);
  }

  INLINE void clear_results() { grad_latent[0].clear(), grad_latent[1].clear(), grad_rope.clear(); }
};
