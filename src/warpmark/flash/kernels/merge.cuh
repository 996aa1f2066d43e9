// Combines the pieces of split tiles, in the order of their keys. A thread takes one vector of one row at a time.
#pragma once

#include "flash/kernels/softmax.cuh"
#include "flash/kernels/work.cuh"

template <class Config> struct Merge {
  using Element = typename Config::Element;
  static constexpr int kThreads = 128, kInFlight = 8, kWidth = Vector<Element>::kWidth,
                       kPartWidth = Vector<float>::kWidth;

  struct Params {
    Results<Element> results;
    WorkOf<Config> work;
    Scale scale;
    Divisor blocks_per_tile, row_vectors;
  };

  static INLINE void run(const Params& p) {
    FlatIndex block{blockIdx.x};
    u32 vector = block.take(p.blocks_per_tile) * kThreads + threadIdx.x;
    // No kernel writes the list of tiles, so it may be read early.
    const Pieces pieces = p.work.split_tile(block.rest);
    ptx::follow_previous_kernel();
    KEEP_ROLLED for (; vector < pieces.first.packed_count * p.row_vectors; vector += p.blocks_per_tile * kThreads) {
      merge_vector(p, pieces, {vector});
    }
  }

  static INLINE void merge_vector(const Params& p, const Pieces& pieces, FlatIndex vector) {
    const int column = vector.take(p.row_vectors) * kWidth, index = vector.rest;
    const QueryRow row = p.work.row(pieces.first, index);
    RowTotals merged = {NEGATIVE_INFINITY, 0.f};
    float sums[kWidth] = {};
    KEEP_ROLLED for (int first = 0; first < pieces.count; first += kInFlight) {
      RowTotals totals[kInFlight];
      Vector<float> parts[kInFlight][kWidth / kPartWidth] = {};
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        totals[i] = {NEGATIVE_INFINITY, 0.f};
        if (first + i >= pieces.count) continue;
        const Position at{pieces.first.slot + (first + i) * pieces.slot_step, 0, index, 0};
        totals[i] = *reinterpret_cast<const RowTotals*>(p.results.partial_totals.from(at).corner);
        const auto* part = reinterpret_cast<const Vector<float>*>(p.results.partial_outputs.from(at).corner + column);
        UNROLL for (int j = 0; j < kWidth / kPartWidth; ++j) parts[i][j] = part[j];
      }
      float maximum = merged.maximum;
      UNROLL for (const RowTotals& piece : totals) maximum = fmaxf(maximum, piece.maximum);
      const float decay = p.scale.weight(merged.maximum, maximum);
      merged = {maximum, merged.sum * decay};
      UNROLL for (float& sum : sums) sum *= decay;
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        const float weight = p.scale.weight(totals[i].maximum, maximum);
        merged.sum = fmaf(totals[i].sum, weight, merged.sum);
        UNROLL for (int j = 0; j < kWidth; ++j)
          sums[j] = fmaf(__uint_as_float(parts[i][j / kPartWidth].words[j % kPartWidth]), weight, sums[j]);
      }
    }
    if (!row.exists) return;
    UNROLL for (float& sum : sums) sum *= merged.normaliser();
    const int output_column = pieces.first.value_slice * p.row_vectors * kWidth + column;
    p.results.output.from(row.at.moved(0, output_column)).write_vector(Vector<Element>::rounded(sums));
    if (output_column == 0) *p.results.lse.from(row.at).corner = merged.lse<Element>(p.scale);
  }
};
