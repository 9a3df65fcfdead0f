// A step that bypasses the dispatcher: a generated loop, a small product or a move, on raw memory.
// It mirrors `Launch`, `Product` and `Move` of `codegen/work.py`.

#pragma once

#include "moves.h"
#include "objects.h"
#include "products.h"

namespace dy2st {

struct Direct {
  using Loop = void (*)(char* const* data, const int64_t* strides, const double* numbers,
                        int64_t rows, int64_t columns);
  enum Divisible { kNo, kByRows, kByElements };
  static constexpr int64_t kGrain = 16384;

  Loop loop = nullptr;
  std::optional<Move> move;  // with neither of the two, it is a product
  std::vector<int64_t> buffers, offsets, sizes, strides;
  std::vector<double> numbers;
  int64_t divisible = kNo, pays = true;

  Direct(PyObject* o, Formulas& formulas) : buffers(integers(field(o, "buffers"))) {
    formulas.read(field(o, "offsets"), offsets);
    formulas.read(field(o, "sizes"), sizes);
    formulas.read(field(o, "strides"), strides);
    if (PyObject_HasAttrString(o, "limit")) move.emplace(o, formulas);
    if (PyObject_HasAttrString(o, "pays")) formulas.read(field(o, "pays"), pays);
    if (!PyObject_HasAttrString(o, "address")) return;
    loop = reinterpret_cast<Loop>(integer(field(o, "address")));
    TORCH_CHECK_VALUE(loop, "a loop has not been compiled");
    divisible = integer(field(o, "divisible"));
  }

  // Returns false, having done nothing, if torch's kernel must do the work or raise the error.
  bool run(char* const* data) const {
    if (!pays) return false;
    if (move) return move->run(data, sizes, strides.data());
    const int64_t columns = sizes[0];
    int64_t rows = 1;
    for (size_t d = 1; d < sizes.size(); d++) rows *= sizes[d];
    const bool is_small = rows * columns <= 2 * kGrain;  // torch keeps these on one thread
    if (!loop) {
      multiply(data, buffers.size() == 4, sizes.data(), strides.data());
    } else if (sizes.size() == 2 && is_small) {
      loop(data, strides.data(), numbers.data(), rows, columns);
    } else if (rows == 1 && divisible == kByElements && !is_small) {
      in_parallel(columns, kGrain, [&](int64_t a, int64_t b) { block(data, 0, 1, a, b); });
    } else {
      const int64_t grain = divisible == kNo || is_small ? rows : (kGrain + columns - 1) / columns;
      in_parallel(rows, grain, [&](int64_t a, int64_t b) { block(data, a, b, 0, columns); });
    }
    return true;
  }

 private:
  // Rows are numbered across all the outer dimensions. The loop itself covers the innermost two.
  void block(char* const* data, int64_t row, int64_t end, int64_t column, int64_t stop) const {
    const size_t count = buffers.size();
    c10::SmallVector<char*, 32> at(count);
    while (row < end) {
      for (size_t k = 0; k < count; k++) at[k] = data[k] + column * strides[k];
      for (int64_t d = 1, rest = row; rest; rest /= sizes[d++]) {
        const int64_t index = rest % sizes[d];
        for (size_t k = 0; k < count; k++) at[k] += index * strides[d * count + k];
      }
      const int64_t taken = std::min(end - row, sizes[1] - row % sizes[1]);
      loop(at.data(), strides.data(), numbers.data(), taken, stop - column);
      row += taken;
    }
  }
};

}  // namespace dy2st
