// The product of float32 matrices on the 16-bit tensor cores. Each value is scaled and split into kParts float16
// numbers: two give float32's precision in three products, and one gives TF32's.
//
// One warpgroup lands slabs of both operands in shared memory. One splits the right operand, a column to a thread.
// One or two split their 64 rows of the left operand in registers, and multiply.
#pragma once

#include "product/kernels/order.cuh"
#include "product/kernels/plain_sums.cuh"
#include "product/kernels/range.cuh"
#include "tiles/float_tile.cuh"
#include "tiles/store.cuh"

template <class Config> struct SplitProduct {
  using Params = TiledProduct<Config>;
  using Split = Format<float16, Config::kParts>;
  static constexpr int kRows = Config::kRows, kColumns = Config::kColumns;
  static constexpr int kMultipliers = kRows / kTileRows, kThreads = (2 + kMultipliers) * kWarpgroupThreads;
  using Writer = TileWriter<float, kMultipliers>;
  static constexpr int kLoaders = kLoaderWarps<Format<float16>>, kSplitStages = 2;
  static constexpr int kLoaderRegisters = 32, kSplitterRegisters = 96, kMultiplierRegisters = 192;

  template <bool kTransposed, int kVectors>
  using Slab = FloatTile<kTransposed ? kPanel : kVectors, kTransposed ? kVectors : kPanel>;

  // The operands' rings get equally many stages, and then the right one whatever is left.
  using SplitSlab = SharedTile<Split, kColumns, kPanel>;
  static constexpr int kLeftBytes = Slab<false, kRows>::kBytes, kRightBytes = Slab<false, kColumns>::kBytes;
  static constexpr int kLandingBytes =
      Config::kSharedBytes - SharedArena::kSmallBytes - Writer::kBytes - kSplitStages * SplitSlab::kBytes;
  static constexpr int kLeftStages = kLandingBytes / (kLeftBytes + kRightBytes);
  static constexpr int kRightStages = (kLandingBytes - kLeftStages * kLeftBytes) / kRightBytes;

  // These go with a stage of the split operand. The peaks cover the item's slabs so far.
  struct alignas(16) ColumnNotes {
    float inverse_scales[kColumns];
    Peak peaks[kColumns];
  };

  const Params& p;
  const Ring<Slab<Config::kTransposedA, kRows>, kLeftStages> lefts;
  const Ring<Slab<Config::kTransposedB, kColumns>, kRightStages> rights;
  const Ring<SplitSlab, kSplitStages> splits;
  ColumnNotes* const notes;
  Turns<kMultipliers> turns;
  u32 turn = 0;

  INLINE SplitProduct(const Params& p, SharedArena& arena)
      : p(p), lefts(arena, kLoaders, kMultipliers), rights(arena, kLoaders, 1),
        splits(arena, kWarpgroupWarps, kMultipliers), notes(*arena.take_small<ColumnNotes[kSplitStages]>()) {}

  static INLINE void run(const Params& p) {
    SharedArena arena;
    SplitProduct block(p, arena);
    begin_work();
    if (warpgroup_index() == 0) {
      ptx::set_register_count<kLoaderRegisters, kThreads>();
      if (uniform_warp_index() < kLoaders) block.load();
    } else if (warpgroup_index() == 1) {
      ptx::set_register_count<kSplitterRegisters, kThreads>();
      p.for_each_item([&](const Item& item) INLINE_LAMBDA { block.split_right(item); });
    } else {
      ptx::set_register_count<kMultiplierRegisters, kThreads>();
      Writer writer(arena);
      block.turns.begin(warpgroup_index() - 2);
      p.for_each_item([&](const Item& item) INLINE_LAMBDA { block.multiply(item, writer); });
      writer.finish();
    }
  }

  INLINE void load() {
    p.for_each_item([&](const Item& item) INLINE_LAMBDA {
      KEEP_ROLLED for (int slab = 0; slab < item.slabs; ++slab, ++turn) {
        land(rights[turn], p.b, p.right(item).slab(slab), rights.vacancy(turn));
        land(lefts[turn], p.a, p.left(item).slab(slab), lefts.vacancy(turn));
      }
    });
  }

  // Where the tensor cores' depth index `slot` lies in a slab. Any order within 16 gives the same sum, so this is
  // the one in which the left operand is read without bank conflicts.
  static INLINE constexpr int depth_of(int slot) {
    return Config::kTransposedA ? slot : slot / 8 * 8 + slot % 8 / 2 + slot % 2 * 4;
  }

  INLINE void split_right(const Item& item) {
    const int column = thread_in_group();
    Peak peak;
    KEEP_ROLLED for (int slab = 0; slab < item.slabs; ++slab, ++turn) {
      rights.wait_until_full(turn);
      if (kColumns == kWarpgroupThreads || uniform(column < kColumns)) split_column(column, peak);
      else splits.vacancy(turn).wait();
      ptx::fence_shared_stores();  // and finishes the reads
      splits.vacancy(turn).publish();
      rights.release(turn);
    }
  }

  INLINE void split_column(int column, Peak& peak) const {
    float values[kPanel];
    read_column(values, column);
    const Range range = Range::of<kPanel / 2, 2>(values);
    const float scale = range.scale();
    peak.include(range);
    splits.vacancy(turn).wait();
    notes[turn % kSplitStages].inverse_scales[column] = range.inverse_scale();
    notes[turn % kSplitStages].peaks[column] = peak;
    UNROLL for (int first = 0; first < kPanel; first += 8) {
      u32 words[Split::kParts][4];
      UNROLL for (int i = 0; i < 4; ++i)
        Split::split(words, i, values[depth_of(first + 2 * i)] * scale, values[depth_of(first + 2 * i + 1)] * scale);
      UNROLL for (int part = 0; part < Split::kParts; ++part)
        ptx::store_shared<4>(splits[turn].at(part, column, first), words[part]);
    }
  }

  INLINE void read_column(float (&values)[kPanel], int column) const {
    UNROLL for (int first = 0; first < kPanel; first += 4) {
      Vector<float> vector;
      if (!Config::kTransposedB) ptx::load_shared(vector.words, rights[turn].at(column, first));
      UNROLL for (int i = 0; i < 4; ++i)
        values[first + i] = Config::kTransposedB ? ptx::load_shared(rights[turn].at(first + i, column)) : vector[i];
    }
  }

  INLINE Accumulator<kPanel> read_rows(int first_row) const {
    Accumulator<kPanel> values;
    UNROLL for (int first = 0; first < values.kCount; first += 4) {
      Vector<float> vector;
      if (!Config::kTransposedA) {
        const u32 lane = lane_index(), row = first_row + warp_in_group() * 16 + lane % 8 + lane / 16 * 8;
        ptx::load_matrices<false>(vector.words, lefts[turn].at(row, column_offset(first) + (lane & 8) / 2));
      }
      UNROLL for (int i = first; i < first + 4; ++i) {
        const u32 depth = thread_column() + column_offset(i), row = first_row + thread_row() + row_offset(i);
        values[i] = Config::kTransposedA ? ptx::load_shared(lefts[turn].at(depth, row)) : vector[i - first];
      }
    }
    return values;
  }

  INLINE void add_slab(Accumulator<kColumns>& sums, Peak (&peaks)[2], int first_row) const {
    lefts.wait_until_full(turn);
    Accumulator<kPanel> values = read_rows(first_row);
    Range ranges[] = {Range::of<kPanel / 8, 4>(values.values), Range::of<kPanel / 8, 4>(values.values + 2)};
    UNROLL for (Range& range : ranges) {
      UNROLL for (int bit = 1; bit < 4; bit *= 2)
        range.largest = fmaxf(range.largest, __shfl_xor_sync(~0u, range.largest, bit));
    }
    values.scale_rows({ranges[0].scale(), ranges[1].scale()});
    const Fragments<Split, kPanel> rows(values);
    const float inverse_scales[] = {ranges[0].inverse_scale(), ranges[1].inverse_scale()};
    UNROLL for (int half = 0; half < 2; ++half) peaks[half].include(ranges[half]);

    Accumulator<kColumns> product;
    splits.wait_until_full(turn);
    turns.take();
    start_product(product, rows, rows_of(splits[turn]));
    finish_products(product);
    turns.pass();
    lefts.release(turn);  // only now are its reads sure to be over
    const float* const of_columns = notes[turn % kSplitStages].inverse_scales + thread_column();
    UNROLL for (int i = 0; i < sums.kCount; ++i) {
      const float2 pair = *reinterpret_cast<const float2*>(of_columns + column_offset(i & ~1));
      sums[i] = fmaf(product[i] * (i % 2 ? pair.y : pair.x), inverse_scales[row_half(i)], sums[i]);
    }
  }

  INLINE void multiply(const Item& item, Writer& writer) {
    const int first_row = (warpgroup_index() - 2) * kTileRows;
    Accumulator<kColumns> sums;
    Peaks<kColumns> peaks;
    sums.clear();
    KEEP_ROLLED for (int slab = 0; slab < item.slabs; ++slab, ++turn) {
      add_slab(sums, peaks.rows, first_row);
      if (slab + 1 < item.slabs) splits.release(turn);
    }
    const auto epilogue = p.begin_epilogue(item, first_row);
    UNROLL for (int i = 0; i < kColumns / 32; ++i)
      peaks.columns[i] = notes[(turn - 1) % kSplitStages].peaks[32 * i + lane_index()];
    const bool stands = is_trustworthy<Split::kParts>(sums, peaks, item.slabs);
    splits.release(turn - 1);
    if (!stands) form_plain_sums<Config::kTransposedA, Config::kTransposedB>(sums, item, first_row, p.a, p.b);
    epilogue.write(writer, p.result, sums);
  }
};
