// What dense and paged attention differ in: how work is listed, and where a row or a key lies.
//
// The query heads that share a key head are packed into one list of rows: packed row m is head m % group of
// query row m / group.
#pragma once

#include "tiles/matrix.cuh"

// One tile of packed rows against a range of keys, for one slice of the value's columns.
struct alignas(8) Item {
  int key_begin, key_end;
  int shared_end;    // every row sees the keys before this one
  int packed_count;  // zero once the work has run out
  int first_packed, first_row, sequence, key_head, value_slice;
  int slot;  // of the partial result, or -1 if the item has all of its rows' keys
};

struct Span {
  int begin, end;
};

struct QueryRow {
  Position at;
  int visible_end;
  bool exists;
};

// The pieces of one split tile.
struct Pieces {
  Item first;
  int count, slot_step;
};

// A launch with an item for each block needs no queue. With `starts_own` the first tickets need none either: they are
// the blocks' numbers.
INLINE int draw_ticket(const Matrix<int>& queue, bool is_first, bool starts_own = true) {
  if (is_first && (starts_own || !queue.exists())) return blockIdx.x;
  return queue.exists() ? starts_own * gridDim.x + atomicAdd(queue.data, 1) : kLargestInt;
}

template <class Element> INLINE Region<Element> only_if(bool exists, Region<Element> row) {
  row.rows = exists;
  return row;
}

// Attention's intermediates stay within float16's range, so only float32 is split.
template <class Element>
using AttentionFormat = OperandFormat<Element>;

struct Heads {
  Divisor group, key_heads, value_slices;

  INLINE void place(Item& item, FlatIndex& flat) const {
    item.value_slice = flat.take(value_slices);
    item.key_head = flat.take(key_heads);
  }
};

// Tiles run from the last, which sees most keys. Sections of heads take turns tile by tile, so that their keys
// stay in L2 and the launch still ends on light tiles. The last tiles may be cut into pieces to fill the GPU.
template <int kRows, int kKeys> struct DenseWork {
  Heads heads;
  Matrix<int> key_range;
  Divisor first_section, section, tiles, pieces;
  int whole_tickets, tickets, query_length, key_length, causal;

  INLINE Item item(int ticket) const {
    if (ticket >= tickets) return {};
    Item item;
    item.slot = ticket < whole_tickets ? -1 : ticket - whole_tickets;
    int piece = 0;
    if (item.slot >= 0) {
      FlatIndex split{u32(item.slot)};
      piece = split.take(pieces);
      ticket = whole_tickets + split.rest;
    }
    const int tile = tiles - 1 - place(item, ticket);
    item.first_row = 0;
    item.first_packed = tile * kRows;
    item.packed_count = lesser(kRows, query_length * heads.group - item.first_packed);

    auto [begin, end] = keys_of(item.sequence);
    end = greater(begin, lesser(end, row(item, item.packed_count - 1).visible_end));
    if (item.slot >= 0) {
      const i64 size = pieces.divide(divide_up(end - begin, kKeys) + pieces - 1) * kKeys;
      begin = lesser<i64>(begin + piece * size, end);
      end = lesser<i64>(begin + size, end);
    }
    item.key_begin = begin;
    item.key_end = end;
    item.shared_end = lesser(end, row(item, 0).visible_end);
    return item;
  }

  // Fills in the sequence and the head, and returns how many of their tiles come before this one.
  INLINE int place(Item& item, int ticket) const {
    const bool is_first = ticket < first_section * tiles;
    FlatIndex flat{u32(is_first ? ticket : ticket - first_section * tiles)};
    const int member = flat.take(is_first ? first_section : section), rank = flat.take(tiles);
    flat = {(is_first ? 0 : first_section + flat.rest * section) + member};
    heads.place(item, flat);
    item.sequence = flat.rest;
    return rank;
  }

  INLINE Span keys_of(int sequence) const {
    if (!key_range.exists()) return {0, key_length};
    const Region<int> range = key_range.from({sequence, 0, 0, 0});
    return {lesser(greater(*range.at(0, 0), 0), key_length), lesser(*range.at(0, 1), key_length)};
  }

  INLINE Pieces split_tile(int index) const { return {item(whole_tickets + index * pieces), pieces, 1}; }

  INLINE QueryRow row(const Item& item, int index) const {
    FlatIndex packed{u32(item.first_packed + index)};
    const int head = item.key_head * heads.group + packed.take(heads.group), row = packed.rest;
    return {{item.sequence, head, row, 0},
            causal ? row - query_length + key_length + 1 : key_length,
            index < item.packed_count};
  }

  // Blocks of 64 packed rows are numbered over all sequences.
  INLINE int first_row_block(const Item& item) const { return item.sequence * divide_up(query_length * heads.group, 64); }

  INLINE Position key(const Item& item, int index) const { return {item.sequence, item.key_head, index, 0}; }
};

// The host lists the work, for all key heads at once. A cache's batch dimension counts pages.
struct PagedWork {
  Heads heads;
  Matrix<int> tables, rows, items, merges;
  Divisor page_size;
  int query_length, causal;

  INLINE Item item(int ticket) const {
    Item item = listed(items, ticket);
    if (item.slot >= 0) item.slot = slot_of(item, item.slot);
    return item;
  }

  // Lets the first page and row look-ups overlap that of the item.
  INLINE void prefetch_index(int line) const {
    const int word = line * 32;
    if (word < tables.rows * tables.row_stride) ptx::prefetch_to_l2(tables.data + word);
    if (word / 2 < rows.rows) ptx::prefetch_to_l2(rows.data + word);
  }

  // A merge has the first slot and the number of pieces where an item has its keys.
  INLINE Pieces split_tile(int index) const {
    Item first = listed(merges, index);
    first.slot = slot_of(first, first.key_begin);
    return {first, first.key_end, heads.key_heads * heads.value_slices};
  }

  INLINE QueryRow row(const Item& item, int index) const {
    FlatIndex packed{u32(item.first_packed + index)};
    const int head = item.key_head * heads.group + packed.take(heads.group);
    int row = query_length, position = 0;
    if (index < item.packed_count) {
      const int* entry = rows.data + 2 * i64(item.first_row + packed.rest);
      row = entry[0], position = entry[1];
    }
    return {{0, head, row, 0}, causal ? position + 1 : item.key_end, row < query_length};
  }

  // A spare block for each sequence makes up for the rounding.
  INLINE int first_row_block(const Item& item) const { return u32(item.first_row * heads.group) / 64 + item.sequence; }

  INLINE Position key(const Item& item, int index) const {
    FlatIndex token{u32(index)};
    const int slot = token.take(page_size);
    return {index < item.key_end ? tables.data[item.sequence * tables.row_stride + token.rest] : 0, item.key_head, slot,
            0};
  }

 private:
  INLINE int slot_of(const Item& item, int listed_slot) const {
    return (listed_slot * heads.key_heads + item.key_head) * heads.value_slices + item.value_slice;
  }

  INLINE Item listed(const Matrix<int>& list, int ticket) const {
    Item item = {};
    FlatIndex flat{u32(ticket)};
    heads.place(item, flat);
    if (flat.rest >= list.rows) return item;
    const Vector<int>* entry = reinterpret_cast<const Vector<int>*>(list.data) + 2 * i64(flat.rest);
    const Vector<int> tile = entry[0], keys = entry[1];
    item.sequence = tile.words[0], item.first_row = tile.words[1], item.first_packed = tile.words[2],
    item.packed_count = tile.words[3];
    item.key_begin = keys.words[0], item.key_end = keys.words[1], item.shared_end = keys.words[2],
    item.slot = keys.words[3];
    return item;
  }
};

template <class Config>
using WorkOf = typename Choose<Config::kPaged, PagedWork, DenseWork<Config::kRows, Config::kKeys>>::Type;
