// Warpgroup products: sums(m, n) is the dot product of vector m of `a` and vector n of `b`.
#pragma once

#include "tiles/registers.cuh"

#if HOPPER

// wgmma's description of an operand's 16-deep slice, in units of 16 bytes.
template <class Tile, bool kTransposed> INLINE u64 describe(Operand<Tile, kTransposed> operand, int part, int depth) {
  constexpr u32 kPanelStride = kTransposed ? Tile::kPanelBytes / 16 : 1, kEightRowStride = 1024 / 16;
  constexpr u32 kSwizzle128 = 1u << 30;
  const u32 start = operand.tile.unswizzled(0, kTransposed ? 0 : operand.first, kTransposed ? operand.first : 0);
  const u32 offset = Tile{0}.unswizzled(part, kTransposed ? depth : 0, kTransposed ? 0 : depth);
  const u32 low = (start / 16 & 0x3fff | kPanelStride << 16) + offset / 16;
  return u64(kSwizzle128 | kEightRowStride) << 32 | low;
}

template <class Format, int kDepth>
INLINE const u32* describe(const Fragments<Format, kDepth>& a, int part, int depth) {
  return &a.words[part][depth / 4];
}

template <int kColumns> INLINE void pin(Accumulator<kColumns>& sums) {
  UNROLL for (int i = 0; i < sums.kCount; ++i) ptx::pin(sums[i]);
}

template <class Format, int kDepth> INLINE void pin(Fragments<Format, kDepth>& fragments) {
  UNROLL for (auto& part : fragments.words) UNROLL for (u32& word : part) ptx::pin(word);
}

template <class Sums, int kCount> INLINE void pin(Sums (&list)[kCount]) {
  UNROLL for (Sums& sums : list) pin(sums);
}

template <int kColumns, class A> INLINE void begin_product(Accumulator<kColumns>& sums, A& a, bool accumulates) {
  pin(sums);
  if constexpr (A::kInRegisters) pin(a);
  ptx::begin_products();
}

template <int kColumns, class A, class B>
INLINE void multiply_slice(Accumulator<kColumns>& sums, const A& a, int a_part, B b, int b_part, int depth,
                           bool accumulates) {
  ptx::wgmma<A::kTransposed, B::kTransposed>(typename B::Format::Number(), sums.values, describe(a, a_part, depth),
                                             describe(b, b_part, depth), accumulates);
}

INLINE void end_product() { ptx::commit_products(); }

// Waits for all but the latest kPending products. Only then may their sums be read and their operands reused.
template <int kPending = 0, class... Sums> INLINE void finish_products(Sums&... sums) {
  ptx::wait_products<kPending>();
  (pin(sums), ...);
}

#else

template <int kColumns, class A> INLINE void begin_product(Accumulator<kColumns>&, A&, bool) {}

template <int kColumns, class A, class B>
INLINE void multiply_slice(Accumulator<kColumns>& sums, const A& a, int a_part, B b, int b_part, int depth, bool) {
  u32 a_words[4], b_words[4];
  if constexpr (A::kInRegisters) {
    UNROLL for (int i = 0; i < 4; ++i) a_words[i] = a.words[a_part][depth / 4 + i];
  } else {
    ptx::load_matrices<A::kTransposed>(a_words, a.matrix_address(a_part, warp_in_group() * 16, depth));
  }
  UNROLL for (int column = 0; column < kColumns; column += 16) {
    ptx::load_matrices<B::kTransposed>(b_words, b.template matrix_address<true>(b_part, column, depth));
    ptx::mma(typename B::Format::Number(), &sums.values[column / 2], a_words, b_words[0], b_words[1]);
    ptx::mma(typename B::Format::Number(), &sums.values[column / 2 + 4], a_words, b_words[2], b_words[3]);
  }
}

template <class Registers> INLINE void pin(Registers&) {}
INLINE void end_product() {}
template <int kPending = 0, class... Sums> INLINE void finish_products(Sums&...) {}

#endif

// Starts a product. Pairs of parts too small to matter are left out. The rest go smallest first, because
// tensor cores truncate the running sum at every step.
template <bool kUnrolls = false, int kColumns, class A, class B>
INLINE void start_product(Accumulator<kColumns>& sums, A a, B b, bool accumulates = false) {
  static_assert(A::kDepth == B::kDepth && kSame<typename A::Format::Number, typename B::Format::Number>);
  static_assert(A::Format::kParts >= B::Format::kParts);
  // Pair n takes its parts from digit n of these. Registers need constant indices, but where both operands are
  // in shared memory a rolled loop spares the instruction cache. kUnrolls is for products too short to hide its turns.
  constexpr u32 kPartsOfA = 0x210100, kPartsOfB = 0x012010;
  constexpr int kPairs = A::Format::kParts * (A::Format::kParts + 1) / 2;
  constexpr int kUnrolled = A::kInRegisters || kUnrolls ? kPairs : 1;
  if (!accumulates && (kUnrolled < kPairs || !HOPPER)) sums.clear(), accumulates = true;
  UNROLL_BY(kUnrolled) for (int pair = kPairs - 1; pair >= 0; --pair) {
    const int a_part = kPartsOfA >> 4 * pair & 3, b_part = kPartsOfB >> 4 * pair & 3;
    if (kUnrolled == 1 || pair == kPairs - 1) begin_product(sums, a, accumulates);
    if (A::kInRegisters && b_part >= B::Format::kParts) continue;
    UNROLL for (int depth = 0; depth < B::kDepth; depth += 16) {
      multiply_slice(sums, a, a_part, b, b_part, depth, accumulates);
      accumulates = true;
    }
  }
  if (kUnrolled < kPairs) begin_product(sums, a, true);  // ptxas wants a fence between a loop and the commit
  end_product();
}

// Starts sums[i] = merge(i, sums[i], product[i]), where `merge` adds its last argument to a function of the others.
// Split formats promise more than the tensor cores' truncated sums keep, so they add in ordinary arithmetic,
// kWidth columns at a time.
template <int kWidth = kPanel, int kFirst = 0, int kColumns, class A, class B, class Merge>
INLINE void start_merged_product(Accumulator<kColumns>& sums, const A& a, B b, Merge merge) {
  if constexpr (B::Format::kParts == 1) {
    UNROLL for (int i = 0; i < sums.kCount; ++i) sums[i] = merge(i, sums[i], -0.f);
    start_product(sums, a, b, true);
  } else if constexpr (kFirst < kColumns) {
    Accumulator<lesser(kWidth, kColumns - kFirst)> product;
    start_product(product, a, b.from(kFirst));
    finish_products(product);
    UNROLL for (int i = 0; i < product.kCount; ++i) {
      sums[kFirst / 2 + i] = merge(kFirst / 2 + i, sums[kFirst / 2 + i], product[i]);
    }
    start_merged_product<kWidth, kFirst + kWidth>(sums, a, b, merge);
  }
}

template <int kWidth = kPanel, int kColumns, class A, class B>
INLINE void start_sum(Accumulator<kColumns>& sums, const A& a, B b) {
  start_merged_product<kWidth>(sums, a, b, [](int, float sum, float product) INLINE_LAMBDA { return sum + product; });
}

// Has warpgroups start their products in turn, so that one's other work falls beside the rest's products.
// All must take equally many turns.
template <int kWarpgroups> struct Turns {
  int warpgroup;

  INLINE void begin(int index) {
    warpgroup = index;
    if (warpgroup == kWarpgroups - 1) pass();
  }
  INLINE void take() const {
    if constexpr (HOPPER && kWarpgroups > 1) ptx::sync_threads(1 + warpgroup, 2 * kWarpgroupThreads);
  }
  INLINE void pass() const {
    if constexpr (HOPPER && kWarpgroups > 1)
      ptx::signal_threads(warpgroup + 1 == kWarpgroups ? 1 : 2 + warpgroup, 2 * kWarpgroupThreads);
  }
};
