// The loading side of attention, and the rings through which it feeds the warpgroups that compute.
#pragma once

#include "flash/kernels/softmax.cuh"
#include "flash/kernels/work.cuh"

template <class Config> struct AttendParams {
  using Element = typename Config::Element;

  TiledMatrix<Element> query[2], key[2], value;  // the second of each pair is MLA's rope part
  Results<Element> results;
  WorkOf<Config> work;
  Matrix<int> queue;  // counts the tickets drawn; left out if no block needs a second item
  Matrix<float> stashes;
  Scale scale;
  int depth_slices, first_rope_slice, stashed_slices;
};

// With kSliced the depth does not fit, and queries and keys pass through their rings a slice at a time.
// With kValueIsKey the keys' first columns are the values, as in MLA. With kStashes an item takes every slice of the
// values, and their sums wait in a stash from one block to the next. With two column groups, MLA's latent comes in
// halves: the first is the key, and the second the value, which the queries have after their rope part.
template <class Config> struct Feed {
  using Element = typename Config::Element;
  using Format = AttentionFormat<Element>;
  static constexpr int kRows = Config::kRows, kKeys = Config::kKeys, kDepth = whole_panels(Config::kDepth),
                       kRopeDepth = Config::kRopeDepth;
  static constexpr int kRowGroups = kRows / kTileRows, kWarpgroups = kRowGroups * Config::kColumnGroups;
  static constexpr int kValueColumns = whole_panels(Config::kWidth), kItemStages = 4;
  static constexpr int kSecondHalf = Config::kColumnGroups > 1 ? kDepth : 0;
  static constexpr bool kSliced = Config::kSliced, kValueIsKey = Config::kValueIsKey;
  static constexpr int kGatheredRows = kRows == 2 * kTileRows ? kRows : kTileRows;
  static constexpr bool kFetches = ALL_ALIGNED && kSliced && Format::kParts > 1 && kRows == kTileRows;
  using QueryTile = SharedTile<Format, kRows, kDepth + kRopeDepth + kSecondHalf>;
  using QueryGather = RowGather<Element, Format, kGatheredRows>;
  using KeyGather = RowGather<Element, Format, kKeys, Config::kPaged && Config::kReadsKeysOnce>;

  const AttendParams<Config>& p;
  Item* const listed;
  const Ring<NoTile, kItemStages> items;
  const Ring<QueryTile, Config::kQueryStages> queries;
  const Ring<SharedTile<Format, kKeys, kDepth + kRopeDepth>, Config::kKeyStages> keys;
  const Ring<typename Choose<kValueIsKey, NoTile, SharedTile<Format, kKeys, kValueColumns>>::Type, Config::kValueStages>
      values;

  INLINE Feed(const AttendParams<Config>& p, SharedArena& arena)
      : p(p),
        listed(*arena.take_small<Item[kItemStages]>()),
        items(arena, 1, 1 + kWarpgroups),
        queries(arena, kWarpgroupWarps, kRowGroups),
        keys(arena, kWarpgroupWarps, kRowGroups),
        values(arena, kWarpgroupWarps, kWarpgroups) {}

  INLINE const Item& item(u32 turn) const { return listed[turn % kItemStages]; }
  INLINE int slices() const { return kSliced ? p.depth_slices : 1; }
  INLINE int value_slices() const { return Config::kStashes ? p.stashed_slices : 1; }

  // An item without keys still takes one block, of zeros, so that both sides need no other case.
  INLINE void run() const {
    const bool leads = uniform_warp_index() == 0;
    if (leads) announce(0);
    else if constexpr (Config::kPaged) p.work.prefetch_index((threadIdx.x - 32) * gridDim.x + blockIdx.x);
    KEEP_ROLLED for (u32 item_turn = 0, block_turn = 0;; ++item_turn) {
      items.wait_until_full(item_turn);
      const Item current = item(item_turn);
      items.release(item_turn);
      if (current.packed_count == 0) return;
      Position row = p.work.key(current, current.key_begin + KeyGather::row());
      prefetch_keys(current, current.key_begin, row);
      if constexpr (!kSliced) load_queries(current, item_turn, 0);
      KEEP_ROLLED for (int first = current.key_begin; first == current.key_begin || first < current.key_end;
                       first += kKeys, ++block_turn) {
        const Position next_row = p.work.key(current, first + kKeys + KeyGather::row());
        if constexpr (kFetches) {
          fetch_slices(current, first, row, block_turn);
        } else {
          KEEP_ROLLED for (int slice = 0; slice < slices(); ++slice) {
            if constexpr (kSliced) load_queries(current, block_turn * slices() + slice, slice);
            load_keys(current, first, row, block_turn * slices() + slice, slice);
          }
        }
        // The next ticket is drawn late, which balances better, but soon enough to hide its latency.
        if (leads && first + kKeys >= current.key_end) announce(item_turn + 1);
        KEEP_ROLLED for (int slice = 0; !kValueIsKey && slice < value_slices(); ++slice)
          load_values(current, first, row, block_turn * value_slices() + slice, current.value_slice + slice);
        row = next_row;
        prefetch_keys(current, first + kKeys, row);
      }
    }
  }

 private:
  INLINE void prefetch_keys(const Item& current, int first, Position row) const {
    if (first + KeyGather::row() >= current.key_end) return;
    KeyGather::prefetch(p.key[0].from(row));
    if constexpr (!kValueIsKey) KeyGather::prefetch(p.value.from(row));
  }

  INLINE void announce(u32 turn) const {
    items.vacancy(turn).wait();
    if (lane_index() == 0) listed[turn % kItemStages] = p.work.item(draw_ticket(p.queue, turn == 0));
    items.vacancy(turn).publish();
  }

  INLINE Region<Element> depth_slice(const TiledMatrix<Element> (&parts)[2], Position at, bool exists, int slice) const {
    const bool is_rope = kSliced && slice >= p.first_rope_slice;
    const int column = (is_rope ? slice - p.first_rope_slice : slice) * kDepth;
    return only_if(exists, parts[is_rope].from(at.moved(0, column)));
  }

  // Beside one computing warpgroup, the loader has the registers to fetch a float32 slice while it splits the last.
  INLINE void fetch_slices(const Item& current, int first, Position key, u32 block_turn) const {
    const QueryRow row = p.work.row(current, QueryGather::row());
    const bool has_key = first + KeyGather::row() < current.key_end;
    const auto fetch = [&](const TiledMatrix<Element> (&parts)[2], Position at, bool exists, int slice) INLINE_LAMBDA {
      return KeyGather::fetch(depth_slice(parts, at, exists && slice < slices(), slice), 0, 0);
    };
    auto query_square = fetch(p.query, row.at, row.exists, 0), key_square = fetch(p.key, key, has_key, 0);
    KEEP_ROLLED for (int slice = 0; slice < slices(); ++slice) {
      const u32 turn = block_turn * slices() + slice;
      const auto next_queries = fetch(p.query, row.at, row.exists, slice + 1);
      const auto next_keys = fetch(p.key, key, has_key, slice + 1);
      queries.vacancy(turn).wait();
      KeyGather::put(queries[turn], 0, 0, query_square);
      keys.vacancy(turn).wait();
      KeyGather::put(keys[turn], 0, 0, key_square);
      KeyGather::publish(queries.vacancy(turn)), keys.vacancy(turn).publish();
      query_square = next_queries, key_square = next_keys;
    }
  }

  // Fills a tile's depth with a slice of the row at `at`, or with all of it and its rope part.
  template <class Gather, class Tile>
  INLINE void gather_depth(Tile tile, int first_row, const TiledMatrix<Element> (&parts)[2], Position at, bool exists,
                           int slice) const {
    Gather::template load<kDepth>(tile, first_row, 0, depth_slice(parts, at, exists, slice));
    if constexpr (kRopeDepth > 0)
      Gather::template load<kRopeDepth>(tile, first_row, kDepth, only_if(exists, parts[1].from(at)));
  }

  INLINE void load_queries(const Item& current, u32 turn, int slice) const {
    KEEP_ROLLED for (int first_row = 0; first_row < kRows; first_row += kGatheredRows) {
      const QueryRow row = p.work.row(current, first_row + QueryGather::row());
      if (!kSliced) QueryGather::prefetch(only_if(row.exists, p.query[0].from(row.at)));
      if (first_row == 0) queries.vacancy(turn).wait();
      gather_depth<QueryGather>(queries[turn], first_row, p.query, row.at, row.exists, slice);
      if constexpr (kSecondHalf > 0) {
        QueryGather::template load<kDepth>(queries[turn], first_row, kDepth + kRopeDepth,
                                           depth_slice(p.query, row.at, row.exists, 1));
      }
    }
    QueryGather::publish(queries.vacancy(turn));
  }

  // TMA takes a dense block, unless keys past the item's end must be zeroed: a hidden NaN is still a NaN.
  template <class Tile>
  INLINE bool loads_by_boxes(Tile tile, const TiledMatrix<Element>& source, const Item& current, int first, int column,
                             const Vacancy& stage) const {
#if HOPPER
    if constexpr (!Config::kPaged && Format::kParts == 1) {
      if (source.access() != Access::kBoxes || !source.matrix.exists()) return false;
      if (first + kKeys > current.key_end && current.key_end < source.matrix.rows) return false;
      if (uniform_warp_index() == 0 && ptx::is_elected()) {
        load_boxes<kKeys, Tile::kColumns>(tile.base, source, p.work.key(current, first).moved(0, column), stage.filled);
      }
      stage.publish();
      return true;
    }
#endif
    return false;
  }

  INLINE void load_keys(const Item& current, int first, Position row, u32 turn, int slice) const {
    const Vacancy stage = keys.vacancy(turn);
    stage.wait();
    if (loads_by_boxes(keys[turn], p.key[0], current, first, slice * kDepth, stage)) return;
    gather_depth<KeyGather>(keys[turn], 0, p.key, row, first + KeyGather::row() < current.key_end, slice);
    KeyGather::publish(stage);
  }

  INLINE void load_values(const Item& current, int first, Position row, u32 turn, int slice) const {
    if constexpr (!kValueIsKey) {
      const Vacancy stage = values.vacancy(turn);
      const int column = kSecondHalf + slice * kValueColumns;
      stage.wait();
      if (loads_by_boxes(values[turn], p.value, current, first, column, stage)) return;
      const bool exists = first + KeyGather::row() < current.key_end;
      KeyGather::template load<kValueColumns>(values[turn], 0, 0, only_if(exists, p.value.from(row.moved(0, column))));
      KeyGather::publish(stage);
    }
  }
};
