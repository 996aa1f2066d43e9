// Combines the pieces of split tiles, in an order that their number fixes. A thread takes one vector of one row at a
// time, and neighbouring threads share the pieces where there are many.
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
    u32 place = block.take(p.blocks_per_tile) * kThreads + threadIdx.x;
    // No kernel writes the list of tiles, so it may be read early.
    const Pieces pieces = p.work.split_tile(block.rest);
    ptx::follow_previous_kernel();
    const int team_bits = (pieces.count > kInFlight) + (pieces.count > 2 * kInFlight) + (pieces.count > 4 * kInFlight);
    const u32 places = pieces.first.packed_count * p.row_vectors << team_bits;
    KEEP_ROLLED for (; place - lane_index() < places; place += p.blocks_per_tile * kThreads) {
      merge_vector(p, pieces, {place >> team_bits}, 1 << team_bits);
    }
  }

  static INLINE void merge_vector(const Params& p, const Pieces& pieces, FlatIndex vector, int team) {
    const int column = vector.take(p.row_vectors) * kWidth, index = vector.rest, member = lane_index() & team - 1;
    const QueryRow row = p.work.row(pieces.first, index);
    const int count = index < pieces.first.packed_count ? pieces.count : 0;
    RowTotals merged = {NEGATIVE_INFINITY, 0.f};
    float sums[kWidth] = {};
    KEEP_ROLLED for (int first = member * kInFlight; first < count; first += team * kInFlight) {
      RowTotals totals[kInFlight];
      Vector<float> parts[kInFlight][kWidth / kPartWidth] = {};
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        totals[i] = {NEGATIVE_INFINITY, 0.f};
        if (first + i >= count) continue;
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
    KEEP_ROLLED for (int distance = 1; distance < team; distance *= 2) {
      const float maximum = fmaxf(merged.maximum, __shfl_xor_sync(~0u, merged.maximum, distance));
      const float weight = p.scale.weight(merged.maximum, maximum);
      const auto joined = [&](float own) INLINE_LAMBDA { return own + __shfl_xor_sync(~0u, own, distance); };
      merged = {maximum, joined(merged.sum * weight)};
      UNROLL for (float& sum : sums) sum = joined(sum * weight);
    }
    if (!row.exists || member > 0) return;
    UNROLL for (float& sum : sums) sum *= merged.normaliser();
    const int output_column = pieces.first.value_slice * p.row_vectors * kWidth + column;
    p.results.output.from(row.at.moved(0, output_column)).write_vector(Vector<Element>::rounded(sums));
    if (output_column == 0) *p.results.lse.from(row.at).corner = merged.lse<Element>(p.scale);
  }
};
