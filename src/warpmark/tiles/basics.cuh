// Number types and thread coordinates. NVRTC has no standard library, and CUDA's own half-precision
// headers would double the compile time of a small kernel.
#pragma once

#define INLINE __device__ __forceinline__
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define KEEP_ROLLED _Pragma("unroll 1")
#define PRAGMA(text) _Pragma(#text)
#define UNROLL_BY(count) PRAGMA(unroll count)

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

using float32 = float;
struct float16 { u16 bits; };
struct bfloat16 { u16 bits; };

template <class A, class B> constexpr bool kSame = false;
template <class A> constexpr bool kSame<A, A> = true;

template <bool kCondition, class Then, class Else> struct Choose { using Type = Then; };
template <class Then, class Else> struct Choose<false, Then, Else> { using Type = Else; };

template <class T> INLINE constexpr T lesser(T a, T b) { return a < b ? a : b; }
template <class T> INLINE constexpr T greater(T a, T b) { return a < b ? b : a; }
INLINE constexpr int divide_up(int count, int size) { return (count + size - 1) / size; }

constexpr int kLargestInt = 0x7fffffff;
constexpr float kLargestFloat = 0x1.fffffep127f;
constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupThreads = 128;

INLINE int lane_index() { return threadIdx.x % 32; }
INLINE int warp_in_group() { return threadIdx.x / 32 % kWarpgroupWarps; }
INLINE int thread_in_group() { return threadIdx.x % kWarpgroupThreads; }

// The shuffle tells the compiler that the value is the same across a warp.
template <class T> INLINE T uniform(T value) { return __shfl_sync(~0u, value, 0); }
INLINE u32 uniform_warp_index() { return uniform(threadIdx.x / 32); }
INLINE int warpgroup_index() { return uniform_warp_index() / kWarpgroupWarps; }

INLINE float sum_over_warp(float value) {
  UNROLL for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// A count that the host has prepared for division by one multiplication. Dividends stay under 2^31.
struct Divisor {
  int value;
  u32 multiplier, shift;

  INLINE operator int() const { return value; }
  INLINE u32 divide(u32 dividend) const { return u64(dividend) * multiplier >> shift; }
};

// Peels coordinates off a flat index, fastest first.
template <class Count> struct FlatIndexOf {
  Count rest;
  INLINE int take(const Divisor& extent) {
    const Count whole = rest;
    rest = sizeof(Count) == 4 ? extent.divide(whole) : whole / extent.value;
    return whole - rest * extent.value;
  }
};
using FlatIndex = FlatIndexOf<u32>;
