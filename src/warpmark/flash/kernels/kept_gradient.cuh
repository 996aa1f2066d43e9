// The query pass as one product: the scores' gradient that the key pass kept, times a slice of the keys. Each warpgroup
// takes two blocks of packed rows, since shorter tiles would wait for L2.
#pragma once

#include "flash/kernels/visitor.cuh"
#include "tiles/multiply.cuh"

template <class Config> struct KeptGradient {
  using Element = typename Config::Element;
  using Params = GradientParams<Config>;
  using Feed = VisitFeed<Config, 2, 1>;
  using Format = typename Feed::Format;
  using Gather = typename Feed::BlockGather;
  static constexpr int kThreads = 3 * kWarpgroupThreads, kRows = Config::kRows, kRowBlocks = kRows / kTileRows;
  static constexpr int kPanels = Config::kProductPanels, kWidth = kPanels * kPanel;

  const Params& p;
  SharedArena arena;
  const Feed feed;
  const Ring<SharedTile<Format, kTileRows, kRows + kWidth>, Config::kStages> blocks;
  u32 turn = 0;
  Accumulator<kWidth> sums[2];

  INLINE explicit KeptGradient(const Params& p) : p(p), feed(p, arena), blocks(arena, kWarpgroupWarps, 2) {}

  static INLINE void run(const Params& p) { run_gradient<KeptGradient>(p); }

  INLINE void load() {
    int seen_end = 0;  // of the block of rows that this lane stands for; the key pass wrote nothing past it
    feed.template run<true>(
        [&](const Visit& visit, int first, const QueryRow& key, const QueryRow&) INLINE_LAMBDA {
          if (first == visit.stream.begin) seen_end = keys_seen(visit.rows, lane_index() % kRowBlocks * kTileRows);
          blocks.vacancy(turn).wait();
          load_scores(visit.rows, first, seen_end);
          load_keys(visit.rows.value_slice * kPanels, key);
          Gather::publish(blocks.vacancy(turn++));
        },
        [](const Visit&) INLINE_LAMBDA {});
  }

  INLINE void compute(int warpgroup) {
    Visitor<Feed> visitor{feed, 2 * warpgroup * kTileRows};
    bool has_begun = false;
    sums[0].clear(), sums[1].clear();
    visitor.run(
        [&](const Visit&, BlockPlace) INLINE_LAMBDA {
          blocks.wait_until_full(turn);
          UNROLL for (int block = 0; block < 2; ++block) {
            start_product(sums[block], columns_of(blocks[turn], visitor.first_row + block * kTileRows),
                          columns_of(blocks[turn], kRows), true);
          }
          finish_products<2>();
          if (has_begun) blocks.release(turn - 1);
          has_begun = true, ++turn;
        },
        [&](const Visit& visit) INLINE_LAMBDA {
          finish_products(sums);
          blocks.release(turn - 1);
          has_begun = false;
          finish_tile(visit, visitor.first_row);
          sums[0].clear(), sums[1].clear();
        });
  }

 private:
  // TMA takes the blocks that were kept whole, a warp for each.
  INLINE void load_scores(const Item& item, int first, int seen_end) const {
    const auto place = [&](int block, int key) INLINE_LAMBDA {
      return p.kept.place(p.visits.work, item, item.first_packed + block * kTileRows, key);
    };
    const bool is_whole = seen_end - first >= kTileRows;
    const int own = uniform_warp_index();
    if (__shfl_sync(~0u, is_whole, own) && ptx::is_elected()) {
      load_boxes<kTileRows, kPanel>(blocks[turn].unswizzled(0, 0, own * kPanel), p.kept.blocks, place(own, first),
                                    blocks.vacancy(turn).filled);
    }
    if (!__any_sync(~0u, !is_whole)) return;
    KEEP_ROLLED for (int block = 0; block < kRowBlocks; ++block) {
      const int key = first + Gather::row(), end = __shfl_sync(~0u, seen_end, block);
      if (end - first < kTileRows)
        Gather::template load<kPanel>(blocks[turn], 0, block * kPanel, only_if(key < end, p.kept.blocks.from(place(block, key))));
    }
  }

  INLINE void load_keys(int first_panel, const QueryRow& key) const {
    const auto row = [&](int panel) INLINE_LAMBDA {
      const auto [part, column] = p.place_of(first_panel + panel);
      return only_if(key.exists, p.streamed[part].from(key.at.moved(0, column)));
    };
    if (first_panel + kPanels <= p.first_rope_slice) return Gather::template load<kWidth>(blocks[turn], 0, kRows, row(0));
    UNROLL for (int panel = 0; panel < kPanels; ++panel)
      Gather::template load<kPanel>(blocks[turn], 0, kRows + panel * kPanel, row(panel));
  }

  // A block's rows are sorted, so its last one sees most.
  INLINE int keys_seen(const Item& item, int first_row) const {
    if (first_row >= item.packed_count) return 0;
    const int last_row = lesser(first_row + kTileRows, item.packed_count) - 1;
    return lesser(p.visits.work.row(item, last_row).visible_end, item.key_end);
  }

  INLINE void finish_tile(const Visit& visit, int first_row) const {
    const int slot = uniform(visit.slot);
    UNROLL for (int block = 0; block < 2; ++block) {
      if (slot >= 0) p.shares.stash(slot).put(block * kWidth, sums[block]);
      UNROLL for (int panel = 0; slot < 0 && panel < kPanels; ++panel)
        write_panel(visit, first_row + block * kTileRows, panel, sums[block].columns(panel * kPanel));
    }
    if (slot < 0 || !p.shares.is_last(slot)) return;
    KEEP_ROLLED for (int panel = 0; panel < 2 * kPanels; ++panel)
      write_panel(visit, first_row + panel / kPanels * kTileRows, panel % kPanels, p.shares.total(slot, panel * kPanel));
  }

  INLINE void write_panel(const Visit& visit, int first_row, int panel, Accumulator<kPanel> results) const {
    const auto [part, column] = p.place_of(visit.rows.value_slice * kPanels + panel);
    UNROLL for (int i = 0; i < results.kCount; ++i) results[i] = fmaf(results[i], p.scale, 0.f);  // -0 becomes +0
    UNROLL for (int half = 0; half < 2; ++half) {
      const KeyRow row = feed.resident_row(visit, first_row + p.kept.reordered(thread_row() + 8 * half));
      Visitor<Feed>::write(p.results[part], row, column, results, half);
    }
  }
};
