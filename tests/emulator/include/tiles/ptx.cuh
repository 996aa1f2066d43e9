// The instructions of warpmark's tiles/ptx.cuh on the CPU. Asynchronous ones act at the worst legal moment:
// loads at once, products and stores only when they are waited for.
#pragma once

#include "threads.h"
#include "tiles/basics.cuh"

namespace emulator {

template <class Number> float widen(u16 bits) {
  if constexpr (kSame<Number, float16>) return __builtin_bit_cast(_Float16, bits);
  else return __uint_as_float(u32(bits) << 16);
}

template <class Number> u16 narrow(float value) {
  if constexpr (kSame<Number, float16>) return __builtin_bit_cast(u16, _Float16(value));
  const u32 bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline u16& shared_number(u32 address) { return *reinterpret_cast<u16*>(shared_at(address, 2)); }
inline u32 swizzled(u32 address) { return address ^ (address >> 7 & 7) << 4; }

// Tensor cores round their running sum toward zero.
inline float truncated(double sum) {
  const float nearest = sum;
  return fabs(nearest) > fabs(sum) && isfinite(nearest) ? __uint_as_float(__float_as_uint(nearest) - 1) : nearest;
}

// Element (row, depth) of a warp's 16x16 first operand.
template <class Number> float from_fragments(const Offers& offers, int row, int depth) {
  return widen<Number>(offers[row % 8 * 4 + depth % 8 / 2][row / 8 + depth / 8 * 2] >> depth % 2 * 16);
}

struct Barrier {
  unsigned parity;
  u16 missing, arrivals;
};
inline Barrier& barrier_at(u32 address) { return *reinterpret_cast<Barrier*>(shared_at(address, 8)); }

// What the tests pack in place of a tensor map.
struct TensorMap {
  void* data;
  i64 sizes[4], strides[4], box_rows;
  enum : i64 { kFloat32, kFloat16, kBfloat16 } type;
};

struct Box {
  u32 shared;
  const TensorMap* map;
  int column, row, head, batch;
  bool adds;

  template <class Element, class Visit> void visit(Visit visit) const {
    if (shared % 1024) fail("a box must be aligned to its swizzle");
    if (batch >= map->sizes[0] || head >= map->sizes[1]) fail("a box lies outside the batches or heads");
    Element* const matrix = static_cast<Element*>(map->data) + batch * map->strides[0] + head * map->strides[1];
    for (int r = 0; r < map->box_rows; ++r) {
      for (int c = 0; c < 128 / sizeof(Element); ++c) {
        const bool inside = row + r < map->sizes[2] && column + c < map->sizes[3];
        visit(*reinterpret_cast<Element*>(shared_at(swizzled(shared + r * 128 + c * sizeof(Element)), sizeof(Element))),
              inside ? matrix + (row + r) * map->strides[2] + column + c : nullptr);
      }
    }
  }

  template <class Element, class Add> void store(Add add) const {
    visit<Element>([&](Element value, Element* global) {
      if (global) *global = adds ? add(value, *global) : value;
    });
  }
  template <class Number> static u16 add(u16 a, u16 b) { return narrow<Number>(widen<Number>(a) + widen<Number>(b)); }

  void run() const {
    if (map->type == map->kFloat32) store<float>([](float a, float b) { return a + b; });
    else store<u16>(map->type == map->kFloat16 ? add<float16> : add<bfloat16>);
  }
};

struct Product {
  float* sums;
  int count;
  float rows[2][16];  // of the first operand, unless `a` describes it
  u64 a, b;
  bool transposed_a, transposed_b, accumulates;
  float (*widen)(u16);

  void read(float* vector, u64 descriptor, bool transposed, int index) const {
    const u32 start = (descriptor & 0x3fff) * 16, leading = (descriptor >> 16 & 0x3fff) * 16;
    const u32 stride = (descriptor >> 32 & 0x3fff) * 16;
    for (int k = 0; k < 16; ++k) {
      const u32 offset = transposed ? index / 64 * leading + index % 64 * 2 + k / 8 * stride + k % 8 * 128
                                    : index / 8 * stride + index % 8 * 128 + k * 2;
      vector[k] = widen(shared_number(swizzled(start + offset)));
    }
  }

  void run() {
    for (int half = 0; half < 2 && a; ++half)
      read(rows[half], a, transposed_a, warp_in_group() * 16 + lane_index() / 4 + 8 * half);
    for (int column = 0; column < count / 2; ++column) {
      float vector[16];
      read(vector, b, transposed_b, column / 2 * 8 + lane_index() % 4 * 2 + column % 2);
      for (int half = 0; half < 2; ++half) {
        float& target = sums[column / 2 * 4 + half * 2 + column % 2];
        double sum = accumulates ? target : 0;
        for (int k = 0; k < 16; ++k) sum += double(rows[half][k]) * vector[k];
        target = truncated(sum);
      }
    }
  }
};

// One thread's operations that have been issued and not yet waited for.
template <class Operation> struct Pending {
  static constexpr unsigned kCapacity = 256;
  Operation operations[kCapacity];
  unsigned groups[kCapacity], issued, done, committed;

  static Pending& mine() {
    static Pending all[kMostThreads];
    return all[threadIdx.x];
  }
  void issue(const Operation& operation) {
    if (issued - done == kCapacity) fail("too many operations in flight");
    groups[issued % kCapacity] = committed;
    operations[issued++ % kCapacity] = operation;
  }
  void wait(unsigned groups_left) {
    while (done < issued && groups[done % kCapacity] + groups_left < committed) operations[done++ % kCapacity].run();
  }
};

}  // namespace emulator

namespace ptx {

using namespace emulator;

inline u32 shared_address(const void* pointer) { return static_cast<const unsigned char*>(pointer) - shared_memory; }
template <class Number> u32 pack(float low, float high) {
  return narrow<Number>(low) | u32(narrow<Number>(high)) << 16;
}
inline float widen_float16(u16 bits) { return emulator::widen<float16>(bits); }
template <class Number> u32 multiply_pairs(u32 a, u32 b) {
  using emulator::widen;
  return pack<Number>(widen<Number>(a) * widen<Number>(b), widen<Number>(a >> 16) * widen<Number>(b >> 16));
}
inline float greater_or_nan(float a, float b) { return a != a || a > b ? a : b; }
inline u32 greatest_in_warp(u32 value) {
  for (const auto& offer : exchange(&value, 1)) value = greater(value, offer[0]);
  return value;
}
template <float (&choose)(float, float)> u32 choose_sizes(u32 a, u32 b) {
  const auto size = [](u16 bits) { return fabsf(emulator::widen<bfloat16>(bits)); };
  return pack<bfloat16>(choose(size(a), size(b)), choose(size(a >> 16), size(b >> 16)));
}
constexpr auto greater_sizes = choose_sizes<fmaxf>, lesser_sizes = choose_sizes<fminf>;
inline void prefetch_to_l2(const void*) {}
inline void load_global_once(u32 (&words)[4], const void* source) {
  if (uintptr_t(source) % 16) fail("misaligned load");
  memcpy(words, source, 16);
}
inline void fence_global_memory() {}
inline void admit_next_kernel() {}
inline void await_previous_kernel() {}
inline void follow_previous_kernel() {}
template <int, int = 0> void set_register_count() {}
inline float exp2(float exponent) { return exp2f(exponent); }
inline void fence_shared_stores() {}
inline bool is_elected() { return lane_index() == 0; }
inline void signal_threads(int barrier, int threads) { join(named_barriers[barrier], threads); }
inline void sync_threads(int barrier, int threads) { meet(named_barriers[barrier], threads); }

template <int kWords> void store_shared(u32 address, const u32* words) {
  memcpy(shared_at(address, 4 * kWords), words, 4 * kWords);
}
inline void store_global(void* target, const u32 (&words)[4]) {
  if (uintptr_t(target) % 16) fail("misaligned store");
  memcpy(target, words, 16);
}
inline void load_shared(u32 (&words)[4], u32 address) { memcpy(words, shared_at(address, 16), 16); }
inline float load_shared(u32 address) { return *reinterpret_cast<float*>(shared_at(address, 4)); }

template <bool kTransposed> void load_matrices(u32* words, u32 address) {
  shared_at(address, 16);
  const Offers& rows = exchange(&address, 1);
  for (int matrix = 0, row = lane_index() / 4, column = lane_index() % 4 * 2; matrix < 4; ++matrix) {
    const auto number = [&](int c) {
      return shared_number(rows[8 * matrix + (kTransposed ? c : row)][0] + 2 * (kTransposed ? row : c));
    };
    words[matrix] = number(column) | u32(number(column + 1)) << 16;
  }
}

inline void store_matrices(u32 address, const u32* words) {
  const Offers& rows = exchange(&address, 1);
  for (int matrix = 0; matrix < 4; ++matrix)
    store_shared<1>(rows[8 * matrix + lane_index() / 4][0] + lane_index() % 4 * 4, words + matrix);
}

inline void init_barrier(u32 address, int arrivals) { barrier_at(address) = {0, u16(arrivals), u16(arrivals)}; }
inline bool has_passed(u32 address, u32 parity) { return barrier_at(address).parity != parity; }
inline void wait_barrier(u32 address, u32 parity) { sleep_while(barrier_at(address).parity, parity); }
inline void arrive(u32 address) {
  Barrier& barrier = barrier_at(address);
  if (--barrier.missing == 0) barrier = {barrier.parity ^ 1, barrier.arrivals, barrier.arrivals};
}

inline void expect_bytes(u32, u32) {}
inline void expect_copies(u32) {}
inline void wait_for_copies() {}

template <bool = false> void copy_async(u32 target, const void* source, bool reads) {
  if (uintptr_t(source) % 16) fail("misaligned copy");
  if (reads) memcpy(shared_at(target, 16), source, 16);
  else memset(shared_at(target, 16), 0, 16);
}

inline void copy_word_async(u32 target, const void* source, bool reads) {
  *reinterpret_cast<u32*>(shared_at(target, 4)) = reads ? *static_cast<const u32*>(source) : 0;
}

inline void load_box(u32 target, const void* map, int column, int row, int head, int batch, u32) {
  const Box box{target, static_cast<const TensorMap*>(map), column, row, head, batch};
  const auto copy = [](auto& number, const auto* global) { number = global ? *global : 0; };
  box.map->type == TensorMap::kFloat32 ? box.visit<u32>(copy) : box.visit<u16>(copy);
}

// Blocks run one after another, so there are no clusters.
template <int> void load_box_for_cluster(u32, const void*, int, int, int, int, u32);
void arrive_in_block(u32, int);
void sync_cluster();

inline void store_box(u32 source, const void* map, int column, int row, int head, int batch, bool adds) {
  Pending<Box>::mine().issue({source, static_cast<const TensorMap*>(map), column, row, head, batch, adds});
}
inline void commit_box_stores() { ++Pending<Box>::mine().committed; }
inline void wait_box_stores() { Pending<Box>::mine().wait(0); }
inline void prefetch_box(const void*, int, int, int, int) {}

inline void begin_products() {}
inline void commit_products() { ++Pending<Product>::mine().committed; }
template <int kPending> void wait_products() { Pending<Product>::mine().wait(kPending); }
template <class T> void pin(T&) {}

template <bool kTransposedA, bool kTransposedB, class Number, int kCount, class A>
void wgmma(Number, float (&sums)[kCount], A a, u64 b, bool accumulates) {
  Product product{sums, kCount, {}, 0, b, kTransposedA, kTransposedB, accumulates, emulator::widen<Number>};
  if constexpr (kSame<A, u64>) {
    product.a = a;
  } else {
    const Offers& offers = exchange(a, 4);
    for (int i = 0; i < 32; ++i)
      product.rows[i / 16][i % 16] = from_fragments<Number>(offers, lane_index() / 4 + i / 16 * 8, i % 16);
  }
  Pending<Product>::mine().issue(product);
}

template <class Number> void mma(Number, float* sums, const u32* a, u32 b0, u32 b1) {
  const u32 words[] = {a[0], a[1], a[2], a[3], b0, b1};
  const Offers& offers = exchange(words, 6);
  for (int i = 0; i < 4; ++i) {
    const int row = lane_index() / 4 + i / 2 * 8, column = lane_index() % 4 * 2 + i % 2;
    double sum = sums[i];
    for (int k = 0; k < 16; ++k) {
      const float b = emulator::widen<Number>(offers[column * 4 + k % 8 / 2][4 + k / 8] >> k % 2 * 16);
      sum += double(from_fragments<Number>(offers, row, k)) * b;
    }
    sums[i] = truncated(sum);
  }
}

}  // namespace ptx
