// The loading side of the backward pass: it draws visits, and walks their blocks.
#pragma once

#include "flash/kernels/kept_scores.cuh"
#include "flash/kernels/shares.cuh"
#include "tiles/gather.cuh"

// A side's factors: of the scores, with MLA's rope part, and of their gradient. They are the queries and the
// output's gradient, or the keys and the values.
enum Part : int { kScoring, kRope, kMixing, kPartCount };

struct PartColumn {
  Part part;
  int column;
};

template <class Config> struct GradientParams {
  using Element = typename Config::Element;

  TiledMatrix<Element> resident[kPartCount], streamed[kPartCount], results[kPartCount];
  KeptScores<Element> kept;
  Matrix<float> lse, deltas, normalisers;
  VisitsOf<Config> visits;
  Shares shares;
  Matrix<int> queue;
  float scale;
  int depth_slices, first_rope_slice, result_slices, leads_group;

  // Where a slice of the scores' depth begins.
  INLINE PartColumn place_of(int slice) const {
    if (Config::kSliced && slice >= first_rope_slice) return {kRope, (slice - first_rope_slice) * Config::kDepth};
    return {kScoring, slice * Config::kDepth};
  }
};

// What the key pass needs to know of each streamed row.
template <int kCount, bool kNormalises> struct alignas(16) RowFacts {
  float lse[kCount], delta[kCount];
  int visible_end[kCount];
  float normaliser[kNormalises ? kCount : 4];
};

// A tile has Config::kRows rows and a block Config::kKeys.
template <class Config, int kWarpgroups, int kFactStages> struct VisitFeed {
  using Element = typename Config::Element;
  using Format = AttentionFormat<Element>;
  using TileGather = RowGather<Element, Format, Config::kRows>;
  using BlockGather = RowGather<Element, Format, Config::kKeys>;
  static constexpr int kBlock = Config::kKeys, kVisitStages = 4;
  static constexpr bool kKeyPass = Config::kKeyPass, kKeepsScores = Config::kKeepsScores;

  // A float32 lse is too coarse for float32 weights. So the query pass goes first and finds what each row's
  // weights add up to, and both passes divide by that.
  static constexpr bool kNormalises = Format::kParts > 1;
  using Facts = RowFacts<kKeyPass ? kBlock : 4, kNormalises>;
  static constexpr bool kFactsAreSmall = !kKeyPass || kBlock == 64;
  static_assert(kFactsAreSmall * kFactStages * sizeof(Facts) + kVisitStages * sizeof(Visit) + 256 <=
                SharedArena::kSmallBytes);

  // This lane's row of a block.
  struct StreamedRow {
    QueryRow row;
    float lse, delta, normaliser;
  };

  const GradientParams<Config>& p;
  Visit* const listed;
  Facts* const noted;
  const Ring<NoTile, kVisitStages> visits;

  INLINE VisitFeed(const GradientParams<Config>& p, SharedArena& arena)
      : p(p), listed(*arena.take_small<Visit[kVisitStages]>()),
        noted(kFactsAreSmall ? *arena.take_small<Facts[kFactStages]>() : *arena.take_among_tiles<Facts[kFactStages]>()),
        visits(arena, 1, 1 + kWarpgroups) {}

  INLINE const Visit& visit(u32 turn) const { return listed[turn % kVisitStages]; }
  INLINE Facts& facts(u32 turn) const { return noted[turn % kFactStages]; }

  INLINE KeyRow resident_row(const Visit& visit, int index) const {
    if constexpr (kKeyPass) return p.visits.key(visit, index);
    const QueryRow row = p.visits.work.row(visit.rows, index);
    return {row.at, row.exists, row.exists};
  }

  INLINE StreamedRow with_facts(const QueryRow& row) const {
    if (!kKeyPass || !row.exists) return {row};
    return {row, *p.lse.from(row.at).corner, p.deltas.from(row.at).read(0, 0),
            kNormalises ? *p.normalisers.from(row.at).corner : 0.f};
  }

  INLINE void note(u32 turn, const StreamedRow& streamed) const {
    if constexpr (kKeyPass) {
      const int index = BlockGather::row();
      facts(turn).lse[index] = streamed.lse, facts(turn).delta[index] = streamed.delta;
      facts(turn).visible_end[index] = streamed.row.exists ? streamed.row.visible_end : 0;
      if constexpr (kNormalises) facts(turn).normaliser[index] = streamed.normaliser;
    }
  }

  // Calls load_block(visit, first, row, next row) for each block, and load_tile(visit) for each tile. A tile's stage
  // is free only after the last tile's last block, so the first block goes ahead of it. An empty visit takes one block
  // of zeros.
  template <bool kLooksAhead, class LoadBlock, class LoadTile>
  INLINE void run(LoadBlock load_block, LoadTile load_tile) const {
    const bool leads = uniform_warp_index() == 0;
    if (leads) announce(0);
    KEEP_ROLLED for (u32 turn = 0;; ++turn) {
      visits.wait_until_full(turn);
      const Visit& current = visit(turn);
      if (uniform(current.remaining) == 0) return;
      const Span stream{uniform(current.stream.begin), uniform(current.stream.end)};
      const int step = uniform(current.step);
      QueryRow ahead = streamed_row(current, stream.begin);
      KEEP_ROLLED for (int first = stream.begin; first == stream.begin || first < stream.end; first += step) {
        const QueryRow row = kLooksAhead ? ahead : streamed_row(current, first);
        if (kLooksAhead) ahead = streamed_row(current, first + step);
        load_block(current, first, row, ahead);
        if (first == stream.begin && uniform(current.is_first)) load_tile(current);
      }
      if (leads) announce(turn + 1);
      visits.release(turn);
    }
  }

 private:
  INLINE void announce(u32 turn) const {
    visits.vacancy(turn).wait();
    if (lane_index() == 0) {
      const bool continues = turn > 0 && visit(turn - 1).remaining > 1;
      // A block of a later kernel in a group may start last of all, so no ticket can be set aside for it.
      Visit next = continues ? p.visits.after(visit(turn - 1))
                             : p.shares.first_visit(p.visits, draw_ticket(p.queue, turn == 0, p.leads_group));
      p.shares.template take_share<kBlock>(next);
      listed[turn % kVisitStages] = next;
    }
    visits.vacancy(turn).publish();
  }

  INLINE QueryRow streamed_row(const Visit& visit, int first) const {
    const int index = first + BlockGather::row();
    if constexpr (kKeyPass) return p.visits.work.row(visit.rows, index);
    else return {p.visits.work.key(visit.rows, index), 0, index < visit.rows.key_end};
  }
};
