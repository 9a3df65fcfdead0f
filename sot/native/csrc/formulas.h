// The sizes of a general plan: a table of `sot/ir/formulas.py`, and the places that take its values.

#pragma once

#include "objects.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace dy2st {

bool is_expression(PyObject* o) { return std::string_view(Py_TYPE(o)->tp_name) == "Expr"; }

class Formulas {
 public:
  // Below it a double holds every integer, so mixed arithmetic is Python's, and nothing overflows.
  static constexpr double kLargest = 0x1p53;

  // Sizes are read first, which adds lines to the table, and `finish` then reads those.
  explicit Formulas(PyObject* table) : table_(table) {}

  size_t cell(PyObject* value) { return integer(Ref(PyObject_CallMethod(table_, "cell", "(O)", value))); }

  // The target must stay where it is. Returns whether it changes with the sizes.
  bool read(PyObject* value, int64_t& target) {
    const bool changes = is_expression(value);
    if (changes) targets_.emplace_back(cell(value), &target);
    else target = integer(value);
    return changes;
  }

  bool read(PyObject* values, std::vector<int64_t>& targets) {
    targets.resize(items(values).size());
    bool changes = false;
    for (size_t i = 0; i < targets.size(); i++) changes |= read(items(values)[i], targets[i]);
    return changes;
  }

  void finish() {
    Ref lines = field(table_, "lines");
    for (auto* line : items(lines)) {
      const auto parts = items(line);
      const auto name = std::find(kNames.begin(), kNames.end(), text(parts[0]));
      TORCH_CHECK_VALUE(name != kNames.end(), "unknown operation ", text(parts[0]));
      const Op op = static_cast<Op>(name - kNames.begin());
      lines_.push_back({op, op == kNumber ? 0 : integer(parts[1]), integer(parts[2])});
      cells_.push_back(op == kNumber ? Cell::of(number(parts[1])) : Cell{});
    }
    conditions_ = integers(field(table_, "conditions"));
    table_ = nullptr;
  }

  // Returns false, with the targets as they were, if a condition fails or a value does not exist.
  bool evaluate(c10::IntArrayRef variables) {
    for (size_t i = 0; i < lines_.size(); i++) {
      const auto [op, a, b] = lines_[i];
      if (op == kVariable) cells_[i] = Cell::of(variables.at(a));
      else if (op != kNumber && !compute(op, cells_[a], cells_[b], cells_[i])) return false;
    }
    for (int64_t condition : conditions_) {
      if (!cells_[condition].whole) return false;
    }
    for (auto [cell, target] : targets_) *target = cells_[cell].whole;
    return true;
  }

  at::Scalar value(size_t cell) const {
    return cells_[cell].is_real ? at::Scalar(cells_[cell].real) : at::Scalar(cells_[cell].whole);
  }

 private:
  enum Op {
    kNumber, kVariable, kAdd, kSub, kMul, kEq, kNe, kLt, kLe, kFloorDiv, kMod, kAnd, kOr,
    kTrueDiv, kPow, kSqrt, kFloat, kFloor, kCeil, kTrunc
  };
  static constexpr std::array<std::string_view, 20> kNames = {
      "number", "variable", "add", "sub", "mul", "eq", "ne", "lt", "le", "floordiv", "mod", "and_",
      "or_", "truediv", "pow", "sqrt", "float", "floor", "ceil", "trunc"};
  struct Line {
    Op op;
    int64_t a, b;
  };
  struct Cell {
    int64_t whole = 0;
    double real = 0;
    bool is_real = false;

    static Cell of(int64_t value) { return {value, static_cast<double>(value), false}; }
    static Cell of(const at::Scalar& value) {
      return value.isFloatingPoint() ? Cell{0, value.toDouble(), true} : of(value.toLong());
    }
  };

  static bool compute(Op op, const Cell& a, const Cell& b, Cell& result) {
    const bool is_real = a.is_real || b.is_real;
    const auto whole = [&](double value) {
      if (!(std::abs(value) < kLargest)) return false;
      result = Cell::of(static_cast<int64_t>(value));
      return true;
    };
    const auto real = [&](double value) { return result = {0, value, true}, std::isfinite(value); };
    const auto either = [&](double value) { return is_real ? real(value) : whole(value); };
    if ((!a.is_real && std::abs(a.real) >= kLargest) || (!b.is_real && std::abs(b.real) >= kLargest)) {
      return false;
    }
    switch (op) {
      case kAdd: return either(a.real + b.real);
      case kSub: return either(a.real - b.real);
      case kMul: return either(a.real * b.real);
      case kEq: return whole(a.real == b.real);
      case kNe: return whole(a.real != b.real);
      case kLt: return whole(a.real < b.real);
      case kLe: return whole(a.real <= b.real);
      case kAnd: return whole(a.whole && b.whole);
      case kOr: return whole(a.whole || b.whole);
      case kTrueDiv: return b.real != 0 && real(a.real / b.real);
      case kPow: return real(std::pow(a.real, b.real));
      case kSqrt: return real(std::sqrt(a.real));
      case kFloat: return real(a.real);
      case kFloor: return whole(std::floor(a.real));
      case kCeil: return whole(std::ceil(a.real));
      case kTrunc: return whole(std::trunc(a.real));
      default: break;
    }
    if (is_real || !b.whole) return false;
    const int64_t rest = a.whole % b.whole, is_below = rest && (rest < 0) != (b.whole < 0);
    return whole(op == kMod ? rest + is_below * b.whole : a.whole / b.whole - is_below);
  }

  PyObject* table_;
  std::vector<Line> lines_;
  std::vector<Cell> cells_;
  std::vector<int64_t> conditions_;
  std::vector<std::pair<size_t, int64_t*>> targets_;
};

}  // namespace dy2st
