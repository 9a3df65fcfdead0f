// Whether a general plan serves a key's sizes. It mirrors `Domain` of `sot/ir/domain.py`.

#pragma once

#include "formulas.h"
#include "key.h"

namespace dy2st {

class Domain {
 public:
  explicit Domain(PyObject* domain) : Domain(domain, Ref(PyObject_CallMethod(domain, "formulas", nullptr))) {}

  // The variables and then the results, or None. It holds the GIL throughout, and so needs no lock.
  PyObject* solve(PyObject* sizes) {
    KeyPart::decode(sizes, given_);
    if (given_.size() != expected_.size()) Py_RETURN_NONE;
    for (size_t i = 0; i < origins_.size(); i++) {
      const double value = std::abs(static_cast<double>(given_.at(origins_[i])));
      if (value < 2 || value >= Formulas::kLargest) Py_RETURN_NONE;
      variables_[i] = value;
    }
    if (!formulas_.evaluate(variables_) || given_ != expected_) Py_RETURN_NONE;
    c10::SmallVector<at::Scalar, 16> values(variables_.begin(), variables_.end());
    for (size_t cell : results_) values.push_back(formulas_.value(cell));
    Ref found(PyTuple_New(values.size()));  // it may run finalizers, and so comes last
    for (size_t i = 0; i < values.size(); i++) {
      const at::Scalar& value = values[i];
      Ref item(value.isFloatingPoint() ? PyFloat_FromDouble(value.toDouble()) : PyLong_FromLongLong(value.toLong()));
      PyTuple_SET_ITEM(found.object, i, item.share());
    }
    return found.share();
  }

 private:
  Domain(PyObject* domain, PyObject* table)
      : formulas_(table), origins_(integers(field(domain, "origins"))), variables_(origins_.size()) {
    formulas_.read(field(domain, "sizes"), expected_);
    Ref results = field(domain, "results");
    for (auto* result : items(results)) results_.push_back(formulas_.cell(result));
    formulas_.finish();
  }

  Formulas formulas_;
  std::vector<int64_t> origins_, variables_, expected_, given_;
  std::vector<size_t> results_;
};

}  // namespace dy2st
