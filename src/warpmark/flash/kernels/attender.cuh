// The computing side of the forward pass, apart from its products: a warpgroup's item, softmax and results.
#pragma once

#include "flash/kernels/feed.cuh"
#include "tiles/multiply.cuh"

template <class Config> struct Attender {
  using Element = typename Config::Element;
  using Params = AttendParams<Config>;
  using Inputs = Feed<Config>;
  using Format = typename Inputs::Format;
  static constexpr int kKeys = Config::kKeys, kWidth = Config::kWidth, kWarpgroups = Inputs::kWarpgroups;
  static constexpr int kThreads = (1 + kWarpgroups) * kWarpgroupThreads;
  using Scores = Accumulator<kKeys>;
  using Weights = Fragments<Format, kKeys>;

  const Params& p;
  SharedArena arena;
  const Inputs feed;
  int first_row = 0, first_column = 0;
  u32 item_turn = ~0u, block_turn = 0;
  int key = 0, key_end = 0, shared_end, visible_end[2];
  Softmax softmax;
  Accumulator<kWidth> output;

  INLINE explicit Attender(const Params& p) : p(p), feed(p, arena) {}

  // Runs the feed in the first warpgroup, and a kernel's compute(warpgroup) in the others.
  template <class Kernel> static INLINE void run_as(const Params& p) {
    constexpr int kLoaderRegisters = Format::kParts > 1 ? 88 : kWarpgroups > 2 ? 32 : 56;
    constexpr int kRegisters = ((kWarpgroups > 2 ? 512 : 504) - kLoaderRegisters) / kWarpgroups / 8 * 8;
    Kernel block(p);
    begin_work();
    const int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
      ptx::set_register_count<kLoaderRegisters, kThreads>();
      block.feed.run();
    } else {
      ptx::set_register_count<kRegisters, kThreads>();
      block.compute(warpgroup - 1);
    }
  }

  template <class Tile> static INLINE auto factors(Tile tile, int first_row = 0) {
    return rows_of(tile.template first_columns<Config::kDepth + Config::kRopeDepth>(), first_row);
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
    if (uniform(item.slot) >= 0) write_piece(item, column, totals);
    else write_rows(item, column, totals);
    __syncwarp();  // or ptxas doubts that the lanes join again, and shuns uniform registers in the whole kernel
  }

 private:
  // The first two lanes of a row's four write the totals of the upper and the lower row.
  static INLINE bool writes_totals(int column) { return column == 0 && lane_index() % 4 < 2; }
  static INLINE bool has_lower_totals() { return lane_index() % 2; }

  INLINE void write_piece(const Item& item, int column, const RowTotals (&totals)[2]) const {
    const int index = first_row + thread_row();
    UNROLL for (int half = 0; half < 2; ++half) {
      const Position at{item.slot, 0, index + 8 * half, column};
      scatter_row(only_if(at.row < item.packed_count, p.results.partial_outputs.from(at)), output, half);
    }
    float* const stored = p.results.partial_totals.from({item.slot, 0, index + 8 * has_lower_totals(), 0}).corner;
    if (writes_totals(column)) *reinterpret_cast<RowTotals*>(stored) = has_lower_totals() ? totals[1] : totals[0];
  }

  INLINE void write_rows(const Item& item, int column, const RowTotals (&totals)[2]) {
    const int index = first_row + thread_row();
    const QueryRow rows[2] = {p.work.row(item, index), p.work.row(item, index + 8)};
    output.scale_rows({totals[0].normaliser(), totals[1].normaliser()});
    UNROLL for (int half = 0; half < 2; ++half) {
      const Position at = rows[half].at.moved(0, item.value_slice * Inputs::kValueColumns + column);
      scatter_row(only_if(rows[half].exists, p.results.output.from(at)), output, half);
    }
    const QueryRow row = has_lower_totals() ? rows[1] : rows[0];
    const RowTotals own = has_lower_totals() ? totals[1] : totals[0];
    if (writes_totals(column) && row.exists && item.value_slice == 0)
      *p.results.lse.from(row.at).corner = own.lse<Element>(p.scale);
  }
};
