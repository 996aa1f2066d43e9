// Skinny, small or shallow products at any alignment, which wait for memory or for their start and not for arithmetic.
// Tiles are small, a multiprocessor holds several blocks, and each of a block's four warps both loads and multiplies.
#pragma once

#include "product/kernels/gathered_sums.cuh"
#include "product/kernels/staged_slab.cuh"

template <class Config> struct LightProduct {
  using Element = typename Config::Element;
  static constexpr bool kCuts = kSame<Element, float>;
  using Parts = OperandFormat<Element>;
  static constexpr int kThreads = kWarpgroupThreads;
  static constexpr int kRows = Config::kRows, kColumns = Config::kColumns, kDepth = Config::kDepth;

  // A whole tile is one product of the warpgroup. Otherwise each warp takes up to 32x32 sums, and where that leaves
  // warps over, layers of them share each slab's depth.
  static constexpr bool kIsWhole = kRows == kTileRows && kColumns == kPanel && kDepth == kPanel;
  static constexpr int kWarpRows = kIsWhole ? 16 : lesser(kRows, 32);
  static constexpr int kWarpColumns = kIsWhole ? kColumns : lesser(kColumns, 32);
  static constexpr int kWarpsAcross = kColumns / kWarpColumns, kLayerWarps = kRows / kWarpRows * kWarpsAcross;
  static constexpr int kLayers = kWarpgroupWarps / kLayerWarps;

  template <bool kTransposed, int kVectors>
  using Padded = PaddedTile<Parts, kTransposed ? kDepth : kVectors, kTransposed ? kVectors : kDepth>;
  template <bool kTransposed, int kVectors>
  using Slab = typename Choose<kIsWhole, SharedTile<Parts, kPanel, kPanel>, Padded<kTransposed, kVectors>>::Type;
  using LeftSlab = Slab<Config::kTransposedA, kRows>;
  using RightSlab = Slab<Config::kTransposedB, kColumns>;
  using Gathered = GatheredSums<Config, kLayers>;  // in the slabs' place, at the end of an item
  static_assert(greater<int>(sizeof(Gathered), LeftSlab::kBytes + RightSlab::kBytes) <= Config::kSharedBytes);

  struct Params {
    Matrix<Element> a, b;
    Matrix<ResultOf<Config>> result;
    typename Config::Steps epilogue;
    TileOrder order;
  };

  const Params& p;
  const LeftSlab left{ptx::shared_address(shared_memory)};
  const RightSlab right{left.base + LeftSlab::kBytes};
  Accumulator<kWarpColumns> sums[kWarpRows / 16] = {};
  Cutter cutter;

  static INLINE void run(const Params& p) { LightProduct{p}.work(); }

  // Each round reads one slab while it multiplies the one before, across the ends of items too.
  INLINE void work() {
    StagedSlab<Element, LeftSlab, Config::kTransposedA, Config::kLoadWidthA> next_left{p.a};
    StagedSlab<Element, RightSlab, Config::kTransposedB, Config::kLoadWidthB> next_right{p.b};
    u32 number = blockIdx.x;  // of the next item to begin
    int depth_left = 0, stored_depth = 0;
    KEEP_ROLLED while (true) {
      const bool begins = depth_left <= 0;
      const u32 stored_number = number - gridDim.x;
      if (begins && number < p.order.items) {
        const Item item = locate(number);
        next_left.move_to(item.corner<Config::kTransposedA>(item.at.row, item.first_depth));
        next_right.move_to(item.corner<Config::kTransposedB>(item.at.column, item.first_depth));
        depth_left = lesser(item.slabs * kPanel, whole_depth() - item.first_depth);
        number += gridDim.x;
      }
      if (stored_depth == 0) ptx::follow_previous_kernel();
      next_left.read_next(depth_left);
      next_right.read_next(depth_left);
      if constexpr (kIsWhole) multiply_as_warpgroup(stored_depth);
      else multiply_as_warps(stored_depth);
      __syncthreads();
      if (begins && stored_depth > 0) finish(locate(stored_number));
      if (depth_left <= 0) return;
      next_left.store(left, cutter);
      next_right.store(right, cutter);
      if (kIsWhole) ptx::fence_shared_stores();
      stored_depth = depth_left, depth_left -= kDepth;
      __syncthreads();
    }
  }

  INLINE Item locate(u32 number) const { return p.order.template locate<kRows, kColumns, 1>(number); }
  INLINE int whole_depth() const { return Config::kTransposedA ? p.a.rows : p.a.columns; }
  INLINE Operand<LeftSlab, Config::kTransposedA> left_vectors(int first) const { return {left, first}; }
  INLINE Operand<RightSlab, Config::kTransposedB> right_vectors(int first) const { return {right, first}; }
  static INLINE int layer() { return warp_in_group() / kLayerWarps; }
  static INLINE int first_row() { return warp_in_group() % kLayerWarps / kWarpsAcross * kWarpRows; }
  static INLINE int first_column() { return warp_in_group() % kWarpsAcross * kWarpColumns; }

  INLINE void multiply_as_warpgroup(int stored_depth) {
    if (stored_depth == 0) return;
    start_sum(sums[0], left_vectors(0), right_vectors(0));
    finish_products(sums[0]);
  }

  INLINE void multiply_as_warps(int stored_depth) {
    KEEP_ROLLED for (int depth = 16 * layer(); depth < lesser(stored_depth, kDepth); depth += 16 * kLayers) {
      u32 columns[kWarpColumns / 16][Parts::kParts][4], rows[Parts::kParts][4];
      UNROLL for (int i = 0; i < kWarpColumns / 16; ++i)
        load_parts<true>(columns[i], right_vectors(first_column() + 16 * i), depth);
      UNROLL for (int down = 0; down < kWarpRows / 16; ++down) {
        load_parts<false>(rows, left_vectors(first_row() + 16 * down), depth);
        UNROLL for (int i = 0; i < kWarpColumns / 8; ++i) add_product(&sums[down][4 * i], rows, columns[i / 2], i % 2);
      }
    }
  }

  template <bool kIsSecond, class Source> static INLINE void load_parts(u32 (*words)[4], Source source, int depth) {
    UNROLL for (int part = 0; part < Parts::kParts; ++part)
      ptx::load_matrices<Source::kTransposed>(words[part], source.template matrix_address<kIsSecond>(part, 0, depth));
  }

  // Tensor cores truncate, so float32's small products come first, and their total is added in ordinary arithmetic.
  static INLINE void add_product(float* sums, const u32 (*a)[4], const u32 (*b)[4], int half) {
    float product[4] = {};
    UNROLL for (int order = Parts::kParts - 1; order >= 0; --order) {
      UNROLL for (int part = 0; part <= order; ++part) {
        const u32* const words = b[part] + 2 * half;
        ptx::mma(typename Parts::Number(), kCuts ? product : sums, a[order - part], words[0], words[1]);
      }
    }
    UNROLL for (int i = 0; i < 4 * kCuts; ++i) sums[i] += product[i];
  }

  INLINE void finish(const Item& item) {
    Gathered& gathered = *reinterpret_cast<Gathered*>(shared_memory);
    float zero_or_nan = 0.f;
    UNROLL for (int down = 0; down < kWarpRows / 16; ++down) {
      gathered.put(layer(), first_row() + 16 * down, first_column(), sums[down]);
      UNROLL for (float sum : sums[down].values) zero_or_nan = fmaf(sum, 0.f, zero_or_nan);
      sums[down].clear();
    }
    if constexpr (kCuts) {
      const bool is_doubtful = !cutter.was_exact() || zero_or_nan != 0.f;
      if (__syncthreads_or(is_doubtful)) gathered.repair(item, p.a, p.b, cutter.largest());
      cutter = {};
    } else {
      __syncthreads();
    }
    gathered.write(item, p.epilogue, p.result);
    __syncthreads();
  }
};
