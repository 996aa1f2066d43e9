// The product of float32 matrices that `pack` has scaled and split. One warpgroup loads, and one or two multiply 64
// rows each. The sums are formed and judged as in split_product.
#pragma once

#include "product/kernels/order.cuh"
#include "product/kernels/plain_sums.cuh"
#include "product/kernels/range.cuh"
#include "tiles/store.cuh"

template <class Config> struct PackedProduct {
  using Split = Format<float16, Config::kParts>;
  static constexpr int kRows = Config::kRows, kColumns = Config::kColumns;
  static constexpr int kMultipliers = kRows / kTileRows, kThreads = (1 + kMultipliers) * kWarpgroupThreads;
  static constexpr int kLoaderRegisters = 40, kMultiplierRegisters = 232;
  using Writer = TileWriter<float, kMultipliers>;

  // A stage holds a run of each vector: one slab in two parts, or two slabs in one.
  static constexpr int kRunSlabs = 2 / Split::kParts, kRun = kRunSlabs * kPanel;
  template <int kVectors> using Runs = SharedTile<Split, kVectors, kRun>;
  template <int kVectors> using RunsAsLoaded = SharedTile<Format<float16>, kVectors, 2 * kPanel>;
  using Stage = Runs<kRows + kColumns>;
  static constexpr int kStages = (Config::kSharedBytes - SharedArena::kSmallBytes - Writer::kBytes) / Stage::kBytes;

  struct alignas(16) StageScales {
    bfloat16 rows[kRows], columns[kColumns];
  };

  struct Source {
    Matrix<float> vectors;
    Matrix<bfloat16> scales;
  };

  struct Params {
    TiledProduct<Config, float16> packed;
    Source a, b;
  };

  const Params& p;
  const Ring<Stage, kStages> ring;
  StageScales* const scales;
  Turns<kMultipliers> turns;
  u32 turn = 0;

  INLINE PackedProduct(const Params& p, SharedArena& arena)
      : p(p), ring(arena, kLoaderWarps<Format<float16>>, kMultipliers),
        scales(*arena.take_small<StageScales[kStages]>()) {}

  static INLINE void run(const Params& p) {
    SharedArena arena;
    PackedProduct block(p, arena);
    begin_work();
    if (warpgroup_index() == 0) {
      ptx::set_register_count<kLoaderRegisters, kThreads>();
      if (is_idle_loader<Format<float16>>()) return;
      p.packed.for_each_item([&](const Item& item) INLINE_LAMBDA { block.load(item); });
    } else {
      ptx::set_register_count<kMultiplierRegisters, kThreads>();
      Writer writer(arena);
      block.turns.begin(warpgroup_index() - 1);
      p.packed.for_each_item([&](const Item& item) INLINE_LAMBDA { block.multiply(item, writer); });
      writer.finish();
    }
  }

  INLINE void load(const Item& item) {
    const int first = threadIdx.x * Vector<bfloat16>::kWidth;  // of the scales that this thread brings
    const Matrix<bfloat16>& source = first < kRows ? p.a.scales : p.b.scales;
    const int vector = first < kRows ? item.at.row + first : item.at.column + first - kRows;
    const Region<bfloat16> own = source.from(item.place(item.first_depth / kRun, vector));
    KEEP_ROLLED for (int run = 0; run * kRunSlabs < item.slabs; ++run, ++turn) {
      const int column = (item.first_depth + run * kRun) * Split::kParts;
      const Vacancy stage = ring.vacancy(turn);
      start_load(RunsAsLoaded<kRows>{left().base}, p.packed.a, item.place(item.at.row, column), stage);
      start_load(RunsAsLoaded<kColumns>{right().base}, p.packed.b, item.place(item.at.column, column), stage);
      if (first < kRows + kColumns) {
        const u32 target = ptx::shared_address(&scales[turn % kStages]) + first * sizeof(bfloat16);
        ptx::copy_async(target, own.columns > 0 ? own.corner + run * own.row_stride : source.data, own.columns > 0);
        ptx::expect_copies(stage.filled);
      }
      stage.publish();
    }
  }

  INLINE Runs<kRows> left() const { return {ring[turn].base}; }
  INLINE Runs<kColumns> right() const { return {ring[turn].base + Runs<kRows>::kBytes}; }

  INLINE void add_run(Accumulator<kColumns>& sums, Peaks<kColumns>& peaks, int first_row) const {
    Accumulator<kColumns> product;
    ring.wait_until_full(turn);
    const Fragments<Split, kRun> fragments(rows_of(left(), first_row));
    turns.take();
    start_product(product, fragments, rows_of(right()));
    turns.pass();

    const StageScales& stage = scales[turn % kStages];
    Scale rows[2];
    float2 columns[kColumns / 8];
    UNROLL for (int half = 0; half < 2; ++half) {
      rows[half] = {widen(stage.rows[first_row + thread_row() + 8 * half])};
      peaks.rows[half].include(rows[half]);
    }
    UNROLL for (int i = 0; i < kColumns / 8; ++i)
      columns[i] = unpack<bfloat16>(*reinterpret_cast<const u32*>(&stage.columns[8 * i + thread_column()]));
    UNROLL for (int i = 0; i < kColumns / 32; ++i)
      peaks.columns[i].include(Scale{widen(stage.columns[32 * i + lane_index()])});
    finish_products(product);
    ring.release(turn);
    UNROLL for (int i = 0; i < sums.kCount; ++i) {
      const Scale column{i % 2 ? columns[i / 4].y : columns[i / 4].x};
      sums[i] = fmaf(product[i] * column.inverse(), rows[row_half(i)].inverse(), sums[i]);
    }
  }

  INLINE void multiply(const Item& item, Writer& writer) {
    const int first_row = (warpgroup_index() - 1) * kTileRows;
    Accumulator<kColumns> sums;
    Peaks<kColumns> peaks;
    sums.clear();
    KEEP_ROLLED for (int slab = 0; slab < item.slabs; slab += kRunSlabs, ++turn) add_run(sums, peaks, first_row);
    const auto epilogue = p.packed.begin_epilogue(item, first_row);
    if (!is_trustworthy<Split::kParts>(sums, peaks, item.slabs))
      form_plain_sums(sums, item, first_row, p.a.vectors, p.b.vectors);
    epilogue.write(writer, p.packed.result, sums);
  }
};
