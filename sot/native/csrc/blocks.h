// Large products, in blocks that stay in the caches. One factor streams from memory, once for each
// block of the other. Normally that is the weights, read as they lie, so they may change at any time.

#pragma once

#include "in_place.h"
#include "panels.h"

#include <optional>
#include <utility>

namespace dy2st {

// The size of equal parts of at most about `most`, in whole units.
int64_t even_share(int64_t count, int64_t most, int64_t unit) {
  const int64_t parts = (count + most - 1) / most;
  return round_up((count + parts - 1) / parts, unit);
}

// A part of a depth that stays in the first cache. Adding it up apart also bounds the rounding.
int64_t band_of(int64_t depth) { return even_share(depth, 400, 16); }

// How many rows or columns of this depth stay in the second cache, beside what streams through it.
int64_t block_for(int64_t count, int64_t depth, int64_t unit) {
  constexpr int64_t kCached = 48 << 10, kFewest = 64;
  return even_share(count, std::clamp(kCached / depth / unit * unit, kFewest, Panels::kMostColumns), unit);
}

// A right factor's columns, in blocks. The last one takes a stray vector too.
struct Blocks {
  int64_t columns, width, count;

  Blocks(int64_t columns, int64_t depth) : columns(columns) {
    const int64_t most = std::max<int64_t>(columns - kLanes, 1);
    width = block_for(most, depth, usual_panel()), count = (most + width - 1) / width;
  }
  int64_t size(int64_t block) const { return block + 1 < count ? width : columns - block * width; }
};

// Multiplies rows of a left factor with one block of the right one's columns.
class Sweep {
 public:
  static constexpr int64_t kStrip = 12, kMostRows = 4 * kStrip;

  // The caller fills the panels that this returns.
  const Panels& begin(int64_t depth, int64_t columns) {
    has_loose_ = false;
    return panels_.emplace(panel_memory_, depth, columns);
  }

  // The sums hold until the next call.
  Floats multiply(Matrix left, int64_t rows) {
    const int64_t width = round_up(panels_->columns, kLanes);
    const Floats sums{sum_memory_.reserve(kMostRows * width), width, 1};
    for (int64_t row = 0; row < rows; row += kStrip) {
      strip(sums.from(row, 0), left.from(row, 0), std::min(kStrip, rows - row));
    }
    return sums;
  }

 private:
  void strip(Floats sums, Matrix given, int64_t rows) {
    const Panels& panels = *panels_;
    const int64_t depth = panels.depth, band = band_of(depth);
    const Floats left = as_floats(given, rows, depth, left_memory_);
    const int64_t count = std::max<int64_t>(panels.tiled() / usual_panel(), 1) * tiles_in(rows, 2);
    const int64_t nbytes = given.down == depth ? kStrip * depth * given.itemsize() : 0;
    Lookahead next = Lookahead::over(given.from(rows, 0).data, nbytes, count * depth);
    for (int64_t k = 0; k < depth; k += band) {
      for (int64_t c = 0; c < panels.tiled();) {
        const Floats panel = panels.panel(c);
        tiles({sums.from(0, c), left.from(0, k), panel.at(k, 0), std::min(band, depth - k), k > 0}, rows, panel.down, next);
        c += panel.down;
      }
    }
    if (panels.loose) add_loose(sums.from(0, panels.tiled()), left, rows);
  }

  void add_loose(Floats sums, Floats left, int64_t rows) {
    const Panels& panels = *panels_;
    const int64_t width = round_up(panels.depth, kLanes);
    const Floats loose{loose_memory_.reserve(kLanes * width), width, 1};
    if (!std::exchange(has_loose_, true)) widen(loose, panels.panel(panels.tiled()).transposed(), kLanes, panels.depth);
    float dots[kLanes][kStrip];
    const Factors<float> factors{{dots[0], kStrip, 1}, loose, left.transposed(), {}, panels.loose, panels.depth};
    int64_t row = 0;
    for (; row + 4 <= rows; row += 4) dot_columns<4>(factors, row);
    for (; row < rows; row++) dot_columns<1>(factors, row);
    for (row = 0; row < rows; row++) {
      for (int64_t c = 0; c < kLanes; c++) *sums.at(row, c) = c < panels.loose ? dots[c][row] : 0;
    }
  }

  Scratch panel_memory_, sum_memory_, left_memory_, loose_memory_;
  std::optional<Panels> panels_;
  bool has_loose_ = false;
};

// sums = left @ right, where the right factor was packed beforehand, in usual panels. It streams.
void by_packed(Floats sums, Floats left, const float* right, int64_t rows, int64_t columns, int64_t depth) {
  const int64_t width = usual_panel(), band = band_of(depth);
  for (int64_t c = 0; c < columns; c += width, right += width * depth) {
    Lookahead next = Lookahead::over(right + width * depth, width * depth * sizeof(float), tiles_in(rows, 2) * depth);
    for (int64_t k = 0; k < depth; k += band) {
      tiles({sums.from(0, c), left.from(0, k), right + k * width, std::min(band, depth - k), k > 0}, rows, width, next);
    }
  }
}

// The same for a right factor with dense rows, as it lies. Running down it would jump a page at each
// step, so it streams in low bands, each of which adds to all the sums.
template <class T>
DY2ST_VECTORS void by_low_bands(Floats sums, Floats left, Strided<T> right, int64_t rows, int64_t columns, int64_t depth) {
  constexpr int64_t kBand = 64, kRun = kBand / 4;
  alignas(64) float panel[kBand * 4 * kLanes];
  const int64_t width = usual_panel(), count = (columns + width - 1) / width;
  const int64_t gap = kRun * right.down * sizeof(T), pace = width * sizeof(T) / tiles_in(rows, 2) + 1;
  for (int64_t k = 0; k < depth; k += kBand) {
    const int64_t height = std::min(kBand, depth - k);
    for (int64_t c = 0, fetched = 0; c < columns; c += width, fetched += kRun) {
      widen({panel, width, 1}, right.from(k, c), height, std::min(width, columns - c));
      // Each run goes along a quarter of the next band's rows.
      Lookahead next{(const char*)right.at(k + kBand + fetched / count, fetched % count * width), gap, pace};
      tiles({sums.from(0, c), left.from(0, k), panel, height, k > 0}, rows, width, next);
    }
  }
}

}  // namespace dy2st
