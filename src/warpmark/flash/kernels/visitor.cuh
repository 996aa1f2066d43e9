// The computing side of the backward pass, apart from its products. With P the softmax's weights and dS the
// gradient of the scores,
//
//   P = exp(scale S - lse)      dS = P (dP - delta)
//
// The query pass sums dS K, and the key pass, which holds everything transposed, dS' Q and P' dO.
#pragma once

#include "flash/kernels/visit_feed.cuh"

struct BlockPlace {
  int first;
  bool needs_mask, ends_tile;
};

template <class Feed> struct Visitor {
  using Scores = Accumulator<Feed::kBlock>;
  using Facts = typename Feed::Facts;
  static constexpr bool kKeyPass = Feed::kKeyPass;

  const Feed& feed;
  const int first_row;
  // Of this thread's two rows in the query pass.
  float lse[2], delta[2];
  int visible_end[2];
  int positions[2];  // of its two keys, in a key pass that keeps scores

  // Calls add_block(visit, place) for each block, and write_results(visit) after a tile's last.
  template <class AddBlock, class WriteResults> INLINE void run(AddBlock add_block, WriteResults write_results) {
    KEEP_ROLLED for (u32 turn = 0;; ++turn) {
      feed.visits.wait_until_full(turn);
      const Visit& visit = feed.visit(turn);
      const int remaining = uniform(visit.remaining), end = uniform(visit.stream.end), step = uniform(visit.step);
      const Span whole{uniform(visit.whole.begin), lesser(uniform(visit.whole.end), end)};
      if (remaining == 0) return;
      if (!kKeyPass) read_rows(visit);
      if constexpr (Feed::kKeepsScores) {
        UNROLL for (int half = 0; half < 2; ++half) positions[half] = feed.p.visits.position(visit, row_index(half));
      }
      int first = uniform(visit.stream.begin);
      KEEP_ROLLED do {
        const bool needs_mask = first < whole.begin || first + Feed::kBlock > whole.end;
        add_block(visit, BlockPlace{first, needs_mask, remaining == 1 && first + step >= end});
        first += step;
      } while (first < end);
      if (remaining == 1) write_results(visit);
      feed.visits.release(turn);
    }
  }

  INLINE KeyRow row(const Visit& visit, int half) const { return feed.resident_row(visit, row_index(half)); }

  INLINE void to_weights(Scores& scores, const Facts& facts) const {
    constexpr float kLog2E = 1.4426950408889634f;
    UNROLL for (int i = 0; i < scores.kCount; ++i) {
      const float row_lse = kKeyPass ? facts.lse[column(i)] : lse[row_half(i)];
      if constexpr (Feed::kNormalises) {
        // Each rounding at the size of the whole exponent costs 1e-7. A small lse comes off last, so there is one.
        const bool is_small = fabsf(row_lse) < 32.f;
        scores[i] = ptx::exp2(
            fmaf(fmaf(scores[i], feed.p.scale, is_small ? 0.f : -row_lse), kLog2E, is_small ? -row_lse * kLog2E : 0.f));
        if constexpr (kKeyPass) scores[i] *= facts.normaliser[column(i)];
      } else {
        scores[i] = ptx::exp2(fmaf(scores[i], feed.p.scale, -row_lse) * kLog2E);
      }
    }
  }

  INLINE float delta_of(int i, const Facts& facts) const {
    return kKeyPass ? facts.delta[column(i)] : delta[row_half(i)];
  }

  // Selects rather than multiplies, so that a NaN in a row cannot reach a key that the row does not see.
  template <class... Tiles>
  INLINE void hide(const Visit& visit, BlockPlace place, const Facts& facts, Tiles&... tiles) const {
    if (!place.needs_mask) return;
    int limits[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      if constexpr (kKeyPass) limits[half] = feed.p.visits.position(visit, row_index(half));
      else limits[half] = visible_end[half] - place.first - thread_column();
    }
    UNROLL for (int i = 0; i < Scores::kCount; ++i) {
      const int limit = limits[row_half(i)];
      if (kKeyPass ? limit >= facts.visible_end[column(i)] : column_offset(i) >= limit) ((tiles[i] = 0.f), ...);
    }
  }

  template <class Weights>
  INLINE void keep(const Visit& visit, BlockPlace place, const Weights& grad_scores, int half) const {
    const auto& p = feed.p;
    if (place.first < visit.stream.end)
      p.kept.keep(p.kept.place(p.visits.work, visit.rows, place.first, positions[half]), grad_scores, half);
  }

  template <class Element, int kColumns>
  static INLINE void write(const TiledMatrix<Element>& target, const KeyRow& row, int column,
                           const Accumulator<kColumns>& sums, int half) {
    scatter_row(only_if(row.exists && target.matrix.exists(), target.from(row.at.moved(0, column))), sums, half);
  }

  INLINE int row_index(int half) const { return first_row + thread_row() + 8 * half; }
  static INLINE int column(int i) { return thread_column() + column_offset(i); }

  INLINE void read_rows(const Visit& visit) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const QueryRow row = feed.p.visits.work.row(visit.rows, row_index(half));
      visible_end[half] = greater(lesser(row.visible_end, visit.rows.key_end), 0);
      lse[half] = only_if(row.exists, feed.p.lse.from(row.at)).read(0, 0);
      delta[half] = only_if(row.exists, feed.p.deltas.from(row.at)).read(0, 0);
    }
  }
};

// Runs a kernel's load() in the first warpgroup and compute(warpgroup) in the others.
template <class Kernel> INLINE void run_gradient(const typename Kernel::Params& p) {
  constexpr int kLoaderRegisters = Kernel::Format::kParts > 1 ? 88 : 56;
  Kernel block(p);
  begin_work_in_group(p.leads_group);
  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    ptx::set_register_count<kLoaderRegisters, Kernel::kThreads>();
    block.load();
    leave_group();
  } else {
    ptx::set_register_count<(504 - kLoaderRegisters) / 2, Kernel::kThreads>();
    block.compute(warpgroup - 1);
  }
}
