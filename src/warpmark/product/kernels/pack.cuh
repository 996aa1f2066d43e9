// Copies operands at any strides into scratch that TMA can read, each vector as one row. float32 values are scaled and
// split on the way, a run at a time. A run's float16 parts lie side by side, and its Scale goes into a second array.
#pragma once

#include "product/kernels/range.cuh"
#include "tiles/square.cuh"

template <class Config> struct Pack {
  using Element = typename Config::Element;
  static constexpr bool kScales = kSame<Element, float>;
  using Number = typename Choose<kScales, float16, Element>::Type;
  using Packed = Format<Number, Config::kParts>;
  static constexpr int kThreads = kSquareThreads, kLanes = kThreads / kSquareSide;  // that share a vector
  static constexpr int kRun = Config::kRunSlabs * kPanel, kHeld = kRun / kLanes, kWidth = Vector<Number>::kWidth;

  struct Job {
    Matrix<Element> vectors;
    Matrix<Number> packed;
    Matrix<bfloat16> scales;  // a row for each run
    Divisor runs, squares, heads;
  };

  struct Params {
    Job jobs[2];
    int first_job_blocks;
  };

  static INLINE void run(const Params& p) {
    const bool is_second = blockIdx.x >= p.first_job_blocks;
    const Job& job = p.jobs[is_second];
    FlatIndex index{blockIdx.x - is_second * p.first_job_blocks};
    const int run = index.take(job.runs), first_vector = index.take(job.squares) * kSquareSide;
    const int head = index.take(job.heads), batch = index.rest, vector = first_vector + threadIdx.x / kLanes;
    float values[kHeld];
    ptx::follow_previous_kernel();
    read(values, job.vectors, {batch, head, first_vector, run * kRun});
    if constexpr (kScales) {
      const Scale scale = scale_down(values);
      const Region<bfloat16> target = job.scales.from({batch, head, run, vector});
      if (threadIdx.x % kLanes == 0 && target.holds(0, 0)) write_rounded(target.corner, scale.value);
    }
    write(job.packed.from({batch, head, vector, run * kRun * Packed::kParts}), values);
  }

  // Where a thread's value i lies in the run.
  static INLINE int depth_of(int i) { return (i / kWidth * kLanes + threadIdx.x % kLanes) * kWidth + i % kWidth; }

  static INLINE void read(float (&values)[kHeld], const Matrix<Element>& source, Position at) {
    SharedSquare* const squares = reinterpret_cast<SharedSquare*>(shared_memory);
    UNROLL for (int slab = 0; slab < Config::kRunSlabs; ++slab)
      SquareShare<Element>(source.from(at.moved(0, slab * kPanel))).store(squares[slab]);
    __syncthreads();
    constexpr int kOfSlab = kHeld / Config::kRunSlabs;
    const int row = threadIdx.x / kLanes;
    UNROLL for (int i = 0; i < kHeld; ++i) values[i] = squares[i / kOfSlab][row][depth_of(i % kOfSlab)];
  }

  static INLINE Scale scale_down(float (&values)[kHeld]) {
    Range range = Range::of<kHeld / 2, 2>(values);
    u32 bits = 0;
    UNROLL for (float value : values) bits |= __float_as_uint(value);
    if (bits << 1) range.largest = fmaxf(range.largest, 0x1p-133f);  // a range takes anything smaller for zero
    UNROLL for (int bit = 1; bit < kLanes; bit *= 2) {
      range.largest = fmaxf(range.largest, __shfl_xor_sync(~0u, range.largest, bit));
      range.smallest = fminf(range.smallest, __shfl_xor_sync(~0u, range.smallest, bit));
    }
    UNROLL for (float& value : values) value *= range.scale();
    return Scale::of(range);
  }

  static INLINE void write(const Region<Number>& target, const float (&values)[kHeld]) {
    UNROLL for (int first = 0; first < kHeld; first += kWidth) {
      if (!target.holds(0, depth_of(first))) return;
      u32 words[Packed::kParts][4];
      UNROLL for (int i = 0; i < 4; ++i) Packed::split(words, i, values[first + 2 * i], values[first + 2 * i + 1]);
      UNROLL for (int part = 0; part < Packed::kParts; ++part)
        ptx::store_global(target.corner + part * kRun + depth_of(first), words[part]);
    }
  }
};
