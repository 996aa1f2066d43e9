// The warpgroup of a sweep that carries the state, and publishes it in shared memory before each chunk.
#pragma once

#include "recurrent/kernels/sweep_stages.cuh"

template <class Stages> struct SweepCarrier {
  using Element = typename Stages::Element;
  static constexpr int kDepth = Stages::kDepth, kBands = Stages::kBands;

  Stages& s;
  const int warp = uniform_warp_index() % kWarpgroupWarps;
  StateBand<Element, kDepth, Stages::kRefined> state[kBands];
  Accumulator<kDepth> tangent[kBands];  // the state's derivative by the carry factor of this segment's whole chunks

  INLINE explicit SweepCarrier(Stages& stages) : s(stages) {}

  INLINE void carry_states() {
    do {
      UNROLL for (int band = 0; band < kBands; ++band) {
        state[band].read(s.job.entering, position(band));
        tangent[band].clear();
      }
      if (s.earlier_turns == 0) s.wait_for_powers();
      carry_through_segment();
    } while (s.next_sequence());
  }

 private:
  INLINE Position position(int band) const {
    return s.segment.state(s.first_width + band * kTileRows, s.depth_slice * kDepth);
  }

  // Rows past the width hold anything.
  INLINE bool has_rows(int band) const {
    return (band + 1) * kTileRows <= Stages::kWidth || band * kTileRows + warp * 16 < Stages::kWidth;
  }

  INLINE void carry_through_segment() {
    const bool leaves = s.ends_segment && s.job.leaving.exists();
    float share = 0.f;
    KEEP_ROLLED for (int turn = 0; turn < s.segment.chunks; ++turn) {
      const u32 n = s.count(turn);
      if (turn >= s.first_output) publish(n - s.first_output);

      const bool is_last = turn + 1 == s.segment.chunks;
      s.values.wait_until_full(n);
      if (s.carrier_has_terms) share += chunk_terms(n, turn);
      if (is_last && !leaves) {
        s.pass_over(s.keys, n);
        s.values.release(n);
        break;
      }
      if (s.has_carry_term) advance_tangent();

      const int length = s.segment.chunk(turn).length;
      const float* weights = s.powers.value.by_distance(!s.segment.reverse, length);
      const auto keys = [&]() INLINE_LAMBDA { return s.keys.wait_until_full(n), s.keys[n]; };
      UNROLL for (int band = 0; band < kBands; ++band)
        state[band].start_update(weighted_columns(s.values[n], band * kTileRows, weights), keys, s.powers, length);
      UNROLL for (int band = 0; band < kBands; ++band) finish_products(state[band].sums);
      s.keys.release(n);
      s.values.release(n);
    }
    UNROLL for (int band = 0; band < kBands && leaves; ++band) state[band].write(s.job.leaving, position(band));
    if (s.has_carry_term && s.job.final_adjoint.exists()) share += final_carry_term();
    s.write_share(0, share);
  }

  INLINE void publish(u32 n) const {
    float units[kBands];
    UNROLL for (int band = 0; band < kBands; ++band) units[band] = unit_in_warp<Element>(state[band].sums);
    s.states.vacancy(n).wait();
    UNROLL for (int band = 0; band < kBands; ++band) {
      if (!has_rows(band)) continue;
      const int row = band * kTileRows + warp_in_group() * 16;
      UNROLL for (int first = 0; first < kDepth; first += 16) {
        const auto columns = scaled(state[band].sums.template columns<16>(first), inverse_of(units[band]));
        Fragments<typename Stages::Format, 16>(columns).store_warp_rows(s.states[n], row, first);
      }
      if (kHasUnits<Element> && lane_index() == 0) s.state_units[row / 16] = units[band] * state[band].unit.size;
    }
    ptx::fence_shared_stores();
    s.states.vacancy(n).publish();
  }

  // The product of the leaving state's derivative and its gradient, from the arrays before the last chunk.
  INLINE float final_carry_term() const {
    const ChunkPowers& powers = s.powers;
    const int length = s.segment.chunk(s.segment.chunks - 1).length;
    const float carry = powers.value.across(length) * powers.slope.across(kChunk), slope = powers.slope.across(length);
    float sums[4] = {};
    UNROLL for (int band = 0; band < kBands; ++band) {
      const float state_slope = slope * state[band].unit.size;
      tangent[band].visit(s.job.final_adjoint, position(band), [&](int i, const float* adjoint) INLINE_LAMBDA {
        sums[i % 4] = fmaf(*adjoint, fmaf(tangent[band][i], carry, state_slope * state[band].sums[i]), sums[i % 4]);
      });
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  // The tangent's product with what this chunk adds to the state's gradient, and the state's with the slope of that.
  INLINE float chunk_terms(u32 n, int turn) const {
    float sum = 0.f;
    if constexpr (Stages::kLoadsPartner) s.partner.wait_until_full(n);
    if (s.has_carry_term && turn > 0) {
      UNROLL for (int band = 0; band < kBands; ++band)
        sum += dot_with_chunk(tangent[band], band, n, s.powers.value.by_distance(false, kChunk));
      sum *= s.powers.slope.across(kChunk);
    }
    if constexpr (Stages::kRefinedTerms) {
      const float* slopes = s.powers.slope.by_distance(s.segment.reverse, s.segment.chunk(turn).length);
      UNROLL for (int band = 0; band < kBands; ++band)
        sum += dot_with_chunk(state[band].sums, band, n, slopes) * state[band].unit.size;
    }
    s.pass_over(s.queries, n);
    if constexpr (Stages::kLoadsPartner) s.partner.release(n);
    return sum;
  }

  // A band's product with the weighted sum of the chunk's partners times its queries.
  INLINE float dot_with_chunk(const Accumulator<kDepth>& values, int band, u32 n, const float* weights) const {
    const auto columns = weighted_columns(s.partner[n], band * kTileRows, weights);
    const float unit = unit_in_warp<Element>(columns);
    const WeightedColumns<Element, Stages::kRefined> rows(scaled(columns, inverse_of(unit)));
    s.queries.wait_until_full(n);
    RowDots dots;
    add_dots(dots, rows, n, values);
    return has_rows(band) ? dots.total() * unit : 0.f;
  }

  // Takes as many columns at a time as there are registers for.
  template <int kFirst = 0, class Rows>
  INLINE void add_dots(RowDots& dots, const Rows& rows, u32 n, const Accumulator<kDepth>& band) const {
    constexpr int kColumns = lesser(kDepth - kFirst, Rows::Format::kParts == 1 && kDepth <= 128 ? kDepth : kPanel);
    Accumulator<kColumns> adjoint;
    start_product(adjoint, rows, columns_of(s.queries[n], kFirst));
    finish_products(adjoint);
    dots.add(adjoint, band.template columns<kColumns>(kFirst));
    if constexpr (kFirst + kColumns < kDepth) add_dots<kFirst + kColumns>(dots, rows, n, band);
  }

  INLINE void advance_tangent() {
    const float carry = s.powers.value.across(kChunk);
    UNROLL for (int band = 0; band < kBands; ++band) {
      UNROLL for (int i = 0; i < kDepth / 2; ++i)
        tangent[band][i] = fmaf(tangent[band][i], carry, state[band].sums[i] * state[band].unit.size);
    }
  }
};
