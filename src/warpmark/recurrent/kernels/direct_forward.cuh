// A short float32 sequence in its quadratic form, without tensor cores. All of a block's inputs arrive in one round
// trip, and nothing is split or carried, so it ends before a sweep has formed its first chunk.
#pragma once

#include "recurrent/kernels/decay.cuh"
#include "tiles/float_tile.cuh"

// A block forms 16 rows and 64 columns of the context or of the final state. Either is some weights times the values.
template <class Config> struct DirectForward {
  static constexpr int kThreads = 256, kRows = 16, kColumns = 64, kTokens = Config::kTokens, kDepth = Config::kDepth;
  static constexpr int kTeams = 4, kTeamThreads = kThreads / kTeams;  // each team takes a share of every sum's terms
  static constexpr int kWidth = Vector<float>::kWidth, kRowStep = kRows / kWidth, kLanes = kColumns / kWidth;

  struct Params {
    TiledMatrix<float> query, key, value, state;
    Matrix<float> decay, context, final_state;
    Divisor column_tiles, heads, batch;
    int context_tiles, include_current;
  };

  // Rows that are read side by side are padded against bank conflicts.
  struct Shared {
    float queries[kRows][kDepth + kWidth], keys[kTokens][kDepth + kWidth], weights[kRows][kTokens + kWidth];
    float state[kDepth][kColumns], values[kTokens][kColumns], shares[kTeams][kRows][kColumns];
    float powers[kTokens + kWidth];
  };
  static_assert(sizeof(Shared) == Config::kSharedBytes);

  using Sums = float[kWidth][kWidth];

  static INLINE void run(const Params& p) {
    Shared& s = *reinterpret_cast<Shared*>(shared_memory);
    FlatIndex flat{blockIdx.x};
    const int column = flat.take(p.column_tiles) * kColumns, head = flat.take(p.heads), batch = flat.take(p.batch);
    // Late tokens have the most work, and go first.
    const int tile = p.context_tiles - 1 - int(flat.rest), length = p.key.matrix.rows;
    const bool is_context = tile >= 0, reads_state = is_context && p.state.matrix.exists();
    const int first_row = (is_context ? tile : -1 - tile) * kRows;
    const int tokens = is_context ? first_row + kRows : length, depth = p.key.matrix.columns;
    ptx::follow_previous_kernel();

    const float decay = decay_of(p.decay, head);
    const bool loads_factors = threadIdx.x < kWarpgroupThreads;
    if (loads_factors) {
      load<kRows>(s.queries, p.query, {batch, head, first_row, 0}, is_context * kRows, depth);
      load<kChunk>(s.keys, p.key, {batch, head, 0, 0}, tokens, depth);
    } else {
      load<kChunk>(s.state, p.state, {batch, head, 0, column}, reads_state * depth, kColumns);
      load<kChunk>(s.values, p.value, {batch, head, 0, column}, tokens, kColumns);
    }
    KEEP_ROLLED for (int n = threadIdx.x; n <= tokens; n += kThreads) s.powers[n] = Power(decay, n).value;
    if (loads_factors) ptx::wait_for_copies();
    __syncthreads();

    if (is_context) weigh_scores(s, first_row, depth, p.include_current);
    else weigh_keys(s, first_row, length);
    ptx::wait_for_copies();
    __syncthreads();

    Sums sums = {};
    if (reads_state) {
      add_product<false>(sums, s.queries, s.state, depth);
      UNROLL for (int i = 0; i < kWidth; ++i) {
        UNROLL for (float& sum : sums[i]) sum *= s.powers[first_row + team_row() + i * kRowStep];
      }
    }
    add_product<false>(sums, s.weights, s.values, tokens);
    float totals[kWidth];
    add_up(totals, s, sums);
    const Position at{batch, head, first_row + total_row(), column + total_lane() * kWidth};
    if (!is_context) {
      const Vector<float> old = p.state.from(at).read_vector();
      UNROLL for (int j = 0; j < kWidth; ++j) totals[j] = fmaf(s.powers[length], old[j], totals[j]);
    }
    (is_context ? p.context : p.final_state).from(at).write_vector(Vector<float>::rounded(totals));
  }

 private:
  // Shared memory serves a vector to two lanes at once if they differ in just one of the two lowest bits.
  static INLINE int team_row() { return (threadIdx.x >> 1 & 1) + (threadIdx.x >> 3 & 2); }
  static INLINE int team_lane() { return (threadIdx.x & 1) + (threadIdx.x >> 1 & 6) + (threadIdx.x >> 2 & 8); }
  static INLINE int total_row() { return threadIdx.x / kLanes; }
  static INLINE int total_lane() { return threadIdx.x % kLanes; }
  static INLINE Vector<float> vector_at(const float& first) { return reinterpret_cast<const Vector<float>&>(first); }

  template <int kRows_, int kPitch> struct PaddedTile {
    static constexpr int kRows = kRows_, kColumns = DirectForward::kColumns;
    u32 base;
    INLINE u32 at(int row, int column) const { return base + (row * kPitch + column) * sizeof(float); }
  };

  // A warpgroup loads whole tiles, with zeros outside the source.
  template <int kHeight, int kPitch>
  static INLINE void load(float (*target)[kPitch], const TiledMatrix<float>& source, Position at, int rows,
                          int columns) {
    KEEP_ROLLED for (int row = 0; row < rows; row += kHeight) {
      KEEP_ROLLED for (int column = 0; column < lesser(columns, kPitch / kColumns * kColumns); column += kColumns) {
        const PaddedTile<kHeight, kPitch> tile{ptx::shared_address(&target[row][column])};
        if (source.access() == Access::kElements) copy_to_tile<1>(tile, source, at.moved(row, column));
        else copy_to_tile<kWidth>(tile, source, at.moved(row, column));
      }
    }
  }

  // A thread's columns are neighbours, or with kTransposed every 16th row of b.
  template <bool kTransposed, class RowOfA, class RowOfB>
  static INLINE void add_product(Sums& sums, const RowOfA* a, const RowOfB* b, int terms) {
    KEEP_ROLLED for (int round = 0; round < terms; round += kTeams * kWidth) {
      const int first = round + threadIdx.x / kTeamThreads * kWidth;
      Vector<float> left[kWidth], right[kWidth];
      UNROLL for (int i = 0; i < kWidth; ++i) {
        left[i] = vector_at(a[team_row() + i * kRowStep][first]);
        right[i] = vector_at(kTransposed ? b[team_lane() + i * kLanes][first] : b[first + i][team_lane() * kWidth]);
      }
      UNROLL for (int k = 0; k < kWidth; ++k) {
        UNROLL for (int i = 0; i < kWidth; ++i) {
          UNROLL for (int j = 0; j < kWidth; ++j)
            sums[i][j] = fmaf(left[i][k], kTransposed ? right[j][k] : right[k][j], sums[i][j]);
        }
      }
    }
  }

  static INLINE void add_up(float (&totals)[kWidth], Shared& s, const Sums& sums) {
    UNROLL for (int i = 0; i < kWidth; ++i) {
      float& share = s.shares[threadIdx.x / kTeamThreads][team_row() + i * kRowStep][team_lane() * kWidth];
      reinterpret_cast<Vector<float>&>(share) = Vector<float>::rounded(sums[i]);
    }
    __syncthreads();
    UNROLL for (float& total : totals) total = 0.f;
    UNROLL for (const auto& shares : s.shares) vector_at(shares[total_row()][total_lane() * kWidth]).add_to(totals);
  }

  static INLINE void weigh_scores(Shared& s, int first_row, int depth, bool include_current) {
    KEEP_ROLLED for (int first = 0; first <= first_row; first += kColumns) {
      Sums sums = {};
      add_product<true>(sums, s.queries, s.keys + first, depth);
      if (first > 0) __syncthreads();
      float scores[kWidth];
      add_up(scores, s, sums);
      UNROLL for (int j = 0; j < kWidth; ++j) {
        const int token = first + total_lane() + j * kLanes, lag = first_row + total_row() - token;
        s.weights[total_row()][token] = masked(scores[j], lag + include_current > 0 ? s.powers[lag] : 0.f);
      }
    }
  }

  static INLINE void weigh_keys(Shared& s, int first_row, int length) {
    KEEP_ROLLED for (int token = total_lane(); token - total_lane() < length; token += kLanes) {
      s.weights[total_row()][token] =
          token < length ? s.keys[token][first_row + total_row()] * s.powers[length - token] : 0.f;
    }
  }
};
