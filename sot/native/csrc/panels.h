// The innermost part of a large product. The right factor is laid out in panels, each a few vectors
// wide and dense along the depth. The left one is only read number by number, so it needs no packing.

#pragma once

#include "matrices.h"

namespace dy2st {

// What the next tiles will read arrives from memory meanwhile. That is fastest in four runs side by
// side, which lie `gap` bytes apart. Each advances by `pace` in every fourth step.
struct Lookahead {
  const char* at;
  int64_t gap, pace;

  static Lookahead over(const void* start, int64_t nbytes, int64_t steps) {
    return {static_cast<const char*>(start), nbytes / 4, std::min<int64_t>(64, (nbytes + steps - 1) / steps)};
  }
};

// sums = left @ panel, or if it `adds`, sums += that. The rows of all three are dense.
struct Tiles {
  Floats sums, left;
  const float* panel;
  int64_t depth;
  bool adds;
};

template <bool IsWide>
struct Register { typedef Vector Type; };
template <>
struct Register<true> { typedef Wide Type; };

template <int R, int V, class Own>
DY2ST_INLINE void step(Own (&sums)[R][V], const float* left, int64_t down, const Own* panel) {
  DY2ST_UNROLL for (int r = 0; r < R; r++) {
    const float a = left[r * down];
    DY2ST_UNROLL for (int v = 0; v < V; v++) sums[r][v] += a * panel[v];
  }
}

template <bool IsWide, int R, int V>
DY2ST_INLINE void tile(const Tiles t, int64_t row, Lookahead& next) {
  constexpr int64_t kWidth = kLanes << IsWide;
  typedef typename Register<IsWide>::Type Own;
  const float *left = t.left.data + row * t.left.down, *end = left + t.depth;
  const Own* panel = reinterpret_cast<const Own*>(t.panel);
  const int64_t down = t.left.down, gap = next.gap, pace = next.pace;
  const char* ahead = next.at;
  Own sums[R][V] = {};
  for (; end - left >= 4; ahead += pace) {
    DY2ST_UNROLL for (int run = 0; run < 4; run++, left++, panel += V) {
      __builtin_prefetch(ahead + run * gap, 0, 2);
      step(sums, left, down, panel);
    }
  }
  for (; left < end; left++, panel += V) step(sums, left, down, panel);
  next.at = ahead;
  DY2ST_UNROLL for (int r = 0; r < R; r++) DY2ST_UNROLL for (int v = 0; v < V; v++) {
    Own& target = *reinterpret_cast<Own*>(t.sums.data + (row + r) * t.sums.down + v * kWidth);
    target = t.adds ? target + sums[r][v] : sums[r][v];
  }
}

// Twelve sums stay in registers. The rows are shared evenly, since a low tile waits for its own sums.
constexpr int64_t tiles_in(int64_t rows, int64_t vectors) { return vectors == 3 ? (rows + 3) / 4 : (rows + 5) / 6; }

template <bool IsWide, int V>
DY2ST_INLINE void column_of_tiles(const Tiles& t, int64_t rows, Lookahead& next) {
  for (int64_t row = 0, left = tiles_in(rows, V); left; left--) {
    const int64_t height = (rows - row + left - 1) / left;
    if (height == 1) tile<IsWide, 1, V>(t, row, next);
    else if (height == 2) tile<IsWide, 2, V>(t, row, next);
    else if (height == 3) tile<IsWide, 3, V>(t, row, next);
    else if (height == 4) tile<IsWide, 4, V>(t, row, next);
    else if constexpr (V < 3) height == 5 ? tile<IsWide, 5, V>(t, row, next) : tile<IsWide, 6, V>(t, row, next);
    row += height;
  }
}

DY2ST_WIDE void wide_tiles(const Tiles& t, int64_t rows, int64_t width, Lookahead& next) {
  if (width == 4 * kLanes) column_of_tiles<true, 2>(t, rows, next);
  else column_of_tiles<true, 3>(t, rows, next);
}

DY2ST_VECTORS void tiles(const Tiles& t, int64_t rows, int64_t width, Lookahead& next) {
  if (width == 2 * kLanes) column_of_tiles<false, 2>(t, rows, next);
  else if (width == 3 * kLanes) column_of_tiles<false, 3>(t, rows, next);
  else if (width == kLanes) column_of_tiles<false, 1>(t, rows, next);
  else wide_tiles(t, rows, width, next);
}

int64_t usual_panel() { return (has_wide_vectors() ? 4 : 2) * kLanes; }

// The width of the next panel, when so many columns are left. One vector alone would be slow.
int64_t panel_for(int64_t columns) {
  const int64_t vectors = columns / kLanes;
  if (has_wide_vectors() && vectors >= 4) return (vectors == 6 ? 6 : vectors == 5 ? 2 : 4) * kLanes;
  return (vectors > 3 ? 2 : vectors) * kLanes;
}

// A range of a right factor's columns, in panels. If few are left over after the whole vectors,
// they are `loose`: computed as dot products, from a last panel of their own.
struct Panels {
  static constexpr int64_t kMostColumns = 256;
  float* data;
  int64_t depth, columns, loose;

  Panels(Scratch& scratch, int64_t depth, int64_t columns) : depth(depth), columns(columns) {
    const int64_t rest = columns % kLanes;
    loose = depth >= 16 * kLanes && 8 * rest <= 5 * kLanes ? rest : 0;
    data = scratch.reserve(round_up(columns, kLanes) * depth);
  }

  int64_t tiled() const { return round_up(columns - loose, kLanes); }
  Floats panel(int64_t column) const {
    return {data + column * depth, column < tiled() ? panel_for(tiled() - column) : kLanes, 1};
  }

  // Copies a matrix's columns.
  void fill(Matrix right) const {
    for (int64_t c = 0; c < columns; c += panel(c).down) {
      widen(panel(c), right.from(0, c), depth, std::min(panel(c).down, columns - c));
    }
  }
};

}  // namespace dy2st
