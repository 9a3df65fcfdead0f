// Gathers and scatters: copies in which a tensor of indices chooses the place on one side.

#pragma once

#include "formulas.h"

#include <cstring>

namespace dy2st {

// It mirrors `Move` of `codegen/work.py`. The operands are the target, the source and the indices.
struct Move {
  enum Kind { kGather, kScatter, kAdd };
  int64_t kind, itemsize, limit = 0, step = 0;
  bool wraps;

  Move(PyObject* o, Formulas& formulas)
      : kind(integer(field(o, "kind"))), itemsize(integer(field(o, "itemsize"))),
        wraps(integer(field(o, "wraps"))) {
    formulas.read(field(o, "limit"), limit);
    formulas.read(field(o, "step"), step);
  }

  // Returns false, having written nothing, if an index is out of range.
  bool run(char* const* data, c10::IntArrayRef sizes, const int64_t* strides) const {
    if (!in_range(data[2], sizes.size() - 1, sizes.data(), strides)) return false;
    walk(data[0], data[1], data[2], sizes.size() - 1, sizes.data(), strides);
    return true;
  }

 private:
  bool in_range(const char* index, int d, const int64_t* sizes, const int64_t* strides) const {
    if (d < 0) {
      const int64_t value = *reinterpret_cast<const int64_t*>(index);
      return value < limit && value >= (wraps ? -limit : 0);
    }
    const int64_t stride = strides[3 * d + 2];
    for (int64_t i = 0; i < (stride ? sizes[d] : 1); i++) {
      if (!in_range(index + i * stride, d - 1, sizes, strides)) return false;
    }
    return true;
  }

  void walk(char* to, const char* from, const char* index, int d, const int64_t* sizes,
            const int64_t* strides) const {
    const int64_t* along = strides + 3 * d;
    if (!d && along[0] == itemsize && along[1] == itemsize && !along[2]) {
      return move(to, from, index, sizes[0]);
    }
    for (int64_t i = 0; i < sizes[d]; i++, to += along[0], from += along[1], index += along[2]) {
      if (d) walk(to, from, index, d - 1, sizes, strides);
      else move(to, from, index, 1);
    }
  }

  void move(char* to, const char* from, const char* index, int64_t count) const {
    const int64_t value = *reinterpret_cast<const int64_t*>(index);
    const int64_t offset = (value < 0 ? value + limit : value) * step;
    if (kind == kGather) from += offset;
    else to += offset;
    if (kind != kAdd) return (void)std::memcpy(to, from, count * itemsize);
    for (int64_t i = 0; i < count; i++) ((float*)to)[i] += ((const float*)from)[i];
  }
};

}  // namespace dy2st
