// The warpgroup of a sweep that forms each chunk's outputs: what its queries read from the published state, plus its
// scores times its values.
#pragma once

#include "recurrent/kernels/sweep_stages.cuh"

template <class Stages> struct SweepOutput {
  using Element = typename Stages::Element;
  using Weights = Fragments<typename Stages::Format, kChunk>;
  static constexpr int kWidth = Stages::kWidth;
  static constexpr bool kIsShallow = Stages::kDepth <= 48;

  // The state's part of an output must not overflow in the scores' unit. Smaller scores vanish from a float16 output.
  static constexpr float kLeastScoreUnit = 0x1p-64f;

  Stages& s;
  typename Stages::Writer writer;

  INLINE explicit SweepOutput(Stages& stages) : s(stages), writer(s.arena) {}

  INLINE void form_outputs() {
    s.powers.fill(decay_of(s.timeline.decay, s.segment.head), s.segment.reverse, s.job.include_current);
    s.wait_for_powers();
    KEEP_ROLLED for (int turn = 0; turn < s.first_output; ++turn) {
      s.pass_over(s.queries, turn);
      if constexpr (Stages::kLoadsKeys) s.pass_over(s.keys, turn);
      s.pass_over(s.values, turn);
    }
    do {
      float share = 0.f;
      KEEP_ROLLED for (int turn = s.first_output; turn < s.segment.chunks; ++turn)
        form_chunk(s.segment.chunk(turn), s.count(turn), share);
      s.write_share(1, share);
    } while (s.next_sequence());
    writer.finish();
  }

 private:
  // What the queries read from the state. Every 16 columns have a unit.
  struct Reading {
    Accumulator<kWidth> sums;
    float units[kWidth / 16];
  };

  INLINE void form_chunk(Chunk chunk, u32 n, float& share) {
    const bool has_score_term = s.has_terms && !s.has_carry_term;
    Accumulator<kChunk> scores, pairs;
    Reading reading;
    if constexpr (Stages::kLoadsTogether) s.values.wait_until_full(n);
    if (has_score_term) {
      wait_for_width_inputs(n);
      start_product<kIsShallow>(pairs, s.by_width(s.partner[n]), s.by_width(s.values[n]));
      finish_products(pairs);
    } else {
      pairs.clear();  // or its registers would stay taken throughout the loop
    }
    s.queries.wait_until_full(n);
    if constexpr (Stages::kLoadsKeys) s.keys.wait_until_full(n);
    start_product<kIsShallow>(scores, s.by_depth(s.queries[n]), s.by_depth(s.keys[n]));
    s.states.wait_until_full(n - s.first_output);
    start_product<kIsShallow>(reading.sums, s.by_depth(s.queries[n]), s.by_depth(s.states[n]));

    finish_products<1>(scores);
    if constexpr (Stages::kLoadsKeys) s.keys.release(n);
    if (has_score_term) share += dot_by_lag(pairs, scores, s.powers.slope.for_scores());
    const float* mask = s.powers.value.for_scores();
    UNROLL for (int i = 0; i < scores.kCount; ++i)
      scores[i] = masked(scores[i], mask[row_offset(i) - column_offset(i)]);
    const float unit = unit_in_warp<Element>(scores, kLeastScoreUnit);
    const Weights weights(scaled(scores, inverse_of(unit)));
    UNROLL for (int i = 0; i < kWidth / 16; ++i) reading.units[i] = kHasUnits<Element> ? s.state_units[i] : 1.f;
    if constexpr (kHasUnits<Element>) finish_reads();
    finish_products(reading.sums);
    s.queries.release(n);
    s.states.release(n - s.first_output);
    wait_for_width_inputs(n);
    if (s.has_terms && !Stages::kRefinedTerms) share += state_term(reading, n, chunk.length);
    if (s.is_loaded(kPartner)) s.partner.release(n);

    const float* distances = s.powers.value.by_distance(s.segment.reverse, chunk.length) + thread_row();
    const float row_weights[2] = {distances[0] * inverse_of(unit), distances[8] * inverse_of(unit)};
    const Position at{s.segment.batch, s.depth_slice * s.timeline.heads + s.segment.head, chunk.first, s.first_width};
    finish_columns(reading, row_weights, weights, unit, n, at);
  }

  // A split product takes a panel at a time anyway, and each panel's store then overlaps the next product.
  template <int kFirst = 0>
  INLINE void finish_columns(const Reading& reading, const float (&row_weights)[2], const Weights& weights, float unit,
                             u32 n, Position at) {
    constexpr int kColumns = lesser(kWidth - kFirst, Stages::kSplits ? kPanel : kWidth);
    Accumulator<kColumns> output = reading.sums.template columns<kColumns>(kFirst);
    start_merged_product(
        output, weights, columns_of(s.values[n], kFirst), [&](int i, float from_state, float from_chunk) INLINE_LAMBDA {
          return fmaf(from_state, row_weights[row_half(i)] * reading.units[kFirst / 16 + i / 8], from_chunk);
        });
    finish_products(output);
    if (kFirst + kColumns == kWidth) s.values.release(n);
    if (s.job.output.matrix.exists())
      write_scaled(writer, s.job.output, at.moved(0, kFirst), output, unit, s.job.adds_to_output);
    if constexpr (kFirst + kColumns < kWidth)
      finish_columns<kFirst + kColumns>(reading, row_weights, weights, unit, n, at);
  }

  INLINE void wait_for_width_inputs(u32 n) const {
    if constexpr (!Stages::kLoadsTogether) s.values.wait_until_full(n);
    if (s.is_loaded(kPartner)) s.partner.wait_until_full(n);
  }

  INLINE float state_term(const Reading& reading, u32 n, int length) const {
    Accumulator<kWidth> partner = read_tile(s.by_width(s.partner[n]));
    UNROLL for (int i = 0; i < partner.kCount; ++i) partner[i] *= reading.units[i / 8];
    RowDots dots;
    dots.add(reading.sums, partner);
    finish_reads();
    const float* slopes = s.powers.slope.by_distance(s.segment.reverse, length) + thread_row();
    return dots.weighted(slopes[0], slopes[8]);
  }

  // Values 0 and 6 of a thread lie on one diagonal, as do 1 and 7, 4 and 10, and so on: each pair shares a weight.
  static INLINE float dot_by_lag(const Accumulator<kChunk>& a, const Accumulator<kChunk>& b, const float* weights) {
    float sums[2] = {};
    UNROLL for (int i = -4; i < a.kCount; i += i % 2 ? 3 : 1) {
      const int below = i + 6;
      const float diagonal = (i >= 0 ? a[i] * b[i] : -0.f) + (below < a.kCount ? a[below] * b[below] : -0.f);
      const float weight = weights[8 - column_offset(below)];
      if (weight != 0.f) sums[below % 2] = fmaf(diagonal, weight, sums[below % 2]);
    }
    return sums[0] + sums[1];
  }
};
