// Applies a function to each element of one or two arrays. A thread takes a few packets: vectors along the last
// axis, or single elements where the layout has none.
#pragma once

#include "elementwise/kernels/functions.cuh"
#include "tiles/matrix.cuh"

template <class Config> struct Map {
  using Element = typename Config::Element;
  using Count = typename Config::Count;
  using Packet = Vector<Element>;
  using Bits = typename Region<Element>::Bits;
  static constexpr int kThreads = 256, kRank = Config::kRank, kInputs = Config::kInputs, kPackets = Config::kPackets;
  static constexpr int kWidth = Config::kHasVectors ? Packet::kWidth : 1;

  // Axes are listed from the last to the first, and the last one counts packets.
  struct Strided {
    Element* data;
    i64 strides[kRank];

    INLINE Element* at(const Count (&place)[kRank]) const {
      i64 offset = 0;
      UNROLL for (int axis = 0; axis < kRank; ++axis) offset += place[axis] * strides[axis];
      return data + offset;
    }
  };

  struct Params {
    Strided result, inputs[kInputs];
    i64 packets;
    Divisor extents[kRank];  // the first axis needs none
  };

  static INLINE void run(const Params& p) {
    const Count first = Count(blockIdx.x) * (kThreads * kPackets) + threadIdx.x, end = p.packets;
    Packet packets[kPackets][kInputs];
    Element* targets[kPackets];
    ptx::follow_previous_kernel();
    UNROLL for (int i = 0; i < kPackets; ++i) {
      if (first + i * kThreads >= end) break;
      FlatIndexOf<Count> index{first + i * kThreads};
      Count place[kRank];
      UNROLL for (int axis = 0; axis < kRank - 1; ++axis) place[axis] = index.take(p.extents[axis]);
      place[kRank - 1] = index.rest;
      targets[i] = p.result.at(place);
      UNROLL for (int input = 0; input < kInputs; ++input) packets[i][input] = read(p.inputs[input].at(place), input);
    }
    UNROLL for (int i = 0; i < kPackets; ++i) {
      if (first + i * kThreads >= end) break;
      const Packet result = apply(packets[i]);
      if constexpr (kWidth > 1) ptx::store_global(targets[i], result.words);
      else *reinterpret_cast<Bits*>(targets[i]) = result.words[0];
    }
  }

  // Bit n of kRepeats says that input n is the same all along the last axis.
  static INLINE Packet read(const Element* source, int input) {
    if (kWidth > 1 && !(Config::kRepeats >> input & 1)) return *reinterpret_cast<const Packet*>(source);
    // A single element is left untouched, or each of a thread's loads would wait for the one before.
    const u32 word = *reinterpret_cast<const Bits*>(source) * (kWidth > 1 && sizeof(Bits) == 2 ? 0x10001u : 1u);
    return {{word, word, word, word}};
  }

  static INLINE Packet apply(const Packet (&inputs)[kInputs]) {
    float values[Packet::kWidth] = {};
    UNROLL for (int i = 0; i < kWidth; ++i)
      values[i] = evaluate<Config>([&](int input) INLINE_LAMBDA { return inputs[input][i]; });
    return Packet::rounded(values);
  }
};
