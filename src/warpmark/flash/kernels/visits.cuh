// The work of the backward pass. A tile stays in shared memory while blocks of the other side stream past it:
// keys past a tile of packed query rows, or packed rows past a tile of keys. Each gradient belongs to one tile,
// which adds its terms in one order.
#pragma once

#include "flash/kernels/work.cuh"

// One sequence's stream past one tile. A tile of shared pages is visited by each sequence that uses it.
struct alignas(8) Visit {
  Item rows;            // which packed rows, and for the query pass which keys; value_slice is the slice of the results
  Span stream, whole;   // blocks inside `whole` need no mask
  Span keys;            // dense: the key range
  int tile, index;      // the key pass's tile, and paged: this visit among all
  int remaining;        // of the tile's visits, this one included; zero once the work has run out
  int is_first;
  int slot, step;       // of this block's share or -1, and from one of its blocks to the next
};

struct KeyRow {
  Position at;
  bool exists, is_live;  // whether it has a gradient to write, and whether it may be read
};

template <class Work> struct QueryVisits {
  Work work;

  INLINE Visit first(int ticket) const {
    const Item item = work.item(ticket);
    return {item, {item.key_begin, item.key_end}, {0, item.shared_end}, {}, 0, 0, item.packed_count > 0, true};
  }
  INLINE Visit after(const Visit& visit) const { return visit; }
};

// Blocks start at multiples of kBlock whether or not rows are pruned, so pruning only leaves out blocks of zeros.
template <int kBlock> INLINE Span stream_from(int first_seeing, int count) {
  return {lesser(first_seeing, count) / kBlock * kBlock, count};
}

template <class Work, int kKeys, int kBlock> struct DenseKeyVisits {
  Work work;

  INLINE Visit first(int ticket) const {
    Visit visit = {};
    if (ticket >= work.tickets) return visit;
    visit.tile = work.place(visit.rows, ticket);
    visit.keys = work.keys_of(visit.rows.sequence);
    const int count = visit.rows.packed_count = work.query_length * work.heads.group, first = visit.tile * kKeys;
    const auto first_seeing = [&](int key) INLINE_LAMBDA {
      return work.causal
                 ? lesser(greater(key - work.key_length + work.query_length, 0), work.query_length) * work.heads.group
                 : 0;
    };
    const Span live{greater(first, visit.keys.begin), lesser(first + kKeys, visit.keys.end)};
    visit.stream = live.begin < live.end ? stream_from<kBlock>(first_seeing(live.begin), count) : Span{count, count};
    visit.whole = {live.begin == first && live.end == first + kKeys ? first_seeing(live.end - 1) : kLargestInt,
                   kLargestInt};
    visit.remaining = 1, visit.is_first = true;
    return visit;
  }
  INLINE Visit after(const Visit& visit) const { return visit; }

  INLINE KeyRow key(const Visit& visit, int row) const {
    const int key = visit.tile * kKeys + row;
    return {work.key(visit.rows, key), key < work.key_length, key >= visit.keys.begin && key < visit.keys.end};
  }
  INLINE int position(const Visit& visit, int row) const {
    return key(visit, row).is_live ? visit.tile * kKeys + row : kLargestInt;
  }
};

template <int kKeys, int kBlock> struct PagedKeyVisits {
  PagedWork work;
  Matrix<int> tiles, visits, slots, positions;

  INLINE Visit first(int ticket) const {
    Visit visit = {};
    FlatIndex flat{u32(ticket)};
    work.heads.place(visit.rows, flat);
    if (flat.rest >= tiles.rows) return visit;
    visit.tile = flat.rest, visit.is_first = true;
    visit.index = tiles.data[2 * i64(visit.tile)], visit.remaining = tiles.data[2 * i64(visit.tile) + 1];
    return visit.remaining ? described(visit) : visit;
  }
  INLINE Visit after(Visit visit) const {
    ++visit.index, --visit.remaining, visit.is_first = false;
    return described(visit);
  }

  INLINE KeyRow key(const Visit& visit, int row) const {
    const int slot = slots.data[i64(visit.tile) * kKeys + row];
    FlatIndex flat{u32(greater(slot, 0))};
    const int in_page = flat.take(work.page_size);
    return {{int(flat.rest), visit.rows.key_head, in_page, 0}, slot >= 0, slot >= 0};
  }
  INLINE int position(const Visit& visit, int row) const { return positions.data[i64(visit.index) * kKeys + row]; }

 private:
  INLINE Visit described(Visit visit) const {
    const int* const entry = visits.data + i64(visit.index) * visits.columns;
    const int group = work.heads.group, count = entry[1], first_seeing = entry[2], first_seeing_all = entry[3];
    visit.rows.first_row = entry[0], visit.rows.sequence = entry[4];
    visit.rows.packed_count = count * group, visit.rows.key_end = kLargestInt;
    visit.stream = stream_from<kBlock>(first_seeing * group, count * group);
    visit.whole = {first_seeing_all < count ? first_seeing_all * group : kLargestInt, kLargestInt};
    return visit;
  }
};

template <class Config> using VisitsOf = typename Choose<
    !Config::kKeyPass, QueryVisits<WorkOf<Config>>,
    typename Choose<Config::kPaged, PagedKeyVisits<Config::kRows, Config::kKeys>,
                    DenseKeyVisits<WorkOf<Config>, Config::kRows, Config::kKeys>>::Type>::Type;
