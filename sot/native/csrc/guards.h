// Runs the reads and guards of a segment from a table. `sot/runtime/native_guards.py` makes it.

#pragma once

#include "objects.h"

namespace dy2st {

class Guards {
 public:
  // The order is that of `NativeStep` in Python.
  enum Code {
    kItem, kAttribute, kCode, kGlobals, kList, kLength, kTuple, kCall,
    kTypeIs, kIs, kEquals, kContains, kTrue, kHasLength, kHasKeys, kHasMro, kTensor,
    kEmptyItem,  // a shortcut, which only `plan` makes
  };

  // (constants, count of parameters, count of those and of results, steps, exported registers)
  // The registers are numbered from the first parameter, so those of constants are negative.
  explicit Guards(PyObject* description) : constants_(Py_NewRef(items(description)[0])) {
    const auto parts = items(description);
    const auto constants = items(parts[0]);
    arity_ = integer(parts[1]);
    blank_.assign(constants.begin(), constants.end());
    first_owned_ = blank_.size() + arity_;
    blank_.resize(constants.size() + integer(parts[2]));
    std::vector<int> uses(blank_.size());
    for (auto* item : items(parts[3])) {
      auto row = integers(item);
      for (size_t i = 3; i < row.size(); i++) row[i] += constants.size();
      for (size_t i = 4; i < row.size(); i++) uses[row[i]]++;
      Step step{Code(row[0]), bool(row[1]), int(row[2]), int(row[3]), int(row[4]), int(row.back())};
      step.rest = rest_.size();
      if (step.code == kTensor) {
        describe_tensor(blank_[step.second]);
      } else if (step.code == kTuple || step.code == kCall) {
        rest_.insert(rest_.end(), row.begin() + 5, row.end());
      }
      step.count = rest_.size() - step.rest;
      steps_.push_back(step);
    }
    exported_ = integers(parts[4]);
    for (auto& index : exported_) uses[index += constants.size()]++;
    for (size_t at = 0; at < steps_.size();) at += plan(at, uses);
  }

  // Returns a tuple of the exported values, or the line of the guard that failed.
  PyObject* run(PyObject* const* state, Py_ssize_t count) const {
    TORCH_CHECK_TYPE(count == arity_, "the state has the wrong length");
    Registers r(blank_, first_owned_);
    std::copy(state, state + count, r.values.begin() + (first_owned_ - arity_));
    for (const Step& planned : plan_) {
      const Step *step = &planned, *end = step + 1;
      if (planned.code == kEmptyItem) {
        const int holds = is_empty_item(planned, r.values.data());
        if (holds > 0) continue;
        step = &steps_[planned.line];
        end = step + planned.count;
        if (holds < 0) return miss(*step, true);
      }
      for (; step != end; step++) {
        const int holds = perform(*step, r.values.data());
        if (holds != step->expected) return miss(*step, holds < 0);
      }
    }
    PyObject* found = PyTuple_New(exported_.size());
    for (size_t i = 0; found && i < exported_.size(); i++) {
      PyTuple_SET_ITEM(found, i, Py_NewRef(r.values[exported_[i]]));
    }
    return found;
  }

 private:
  struct Step {
    Code code;
    bool expected;
    int line, result, first, second;
    int rest = 0, count = 0;
  };

  struct Registers {
    c10::SmallVector<PyObject*, 256> values;
    size_t first_owned;
    Registers(const std::vector<PyObject*>& blank, size_t first)
        : values(blank.begin(), blank.end()), first_owned(first) {}
    ~Registers() {
      for (size_t i = first_owned; i < values.size(); i++) Py_XDECREF(values[i]);
    }
  };

  // How a kTensor step's numbers lie in `rest_`. If sizes are fixed, they and the strides follow.
  enum { kDtype, kDeviceType, kDeviceIndex, kRequiresGrad, kRank, kSizes };

  // (dtype, layout, True for the CPU or else a device, requires_grad), and maybe (sizes, strides)
  void describe_tensor(PyObject* description) {
    const auto parts = items(description);
    const at::Device device =
        parts[2] == Py_True ? at::Device(at::kCPU) : reinterpret_cast<THPDevice*>(parts[2])->device;
    const int64_t dtype = int64_t(reinterpret_cast<THPDtype*>(parts[0])->scalar_type);
    const int64_t rank = parts.size() > 4 ? int64_t(items(parts[4]).size()) : -1;
    rest_.insert(rest_.end(),
                 {dtype, int64_t(device.type()), device.index(), parts[3] == Py_True, rank});
    for (size_t i = 4; i < parts.size(); i++) {
      for (auto number : integers(parts[i])) rest_.push_back(number);
    }
  }

  // Most guards say that a module has no hooks. One shortcut makes the three steps of such a check.
  // If it fails, the `count` steps from `line` run, and name the guard.
  // Returns how many steps from `at` are planned.
  int plan(size_t at, const std::vector<int>& uses) {
    const Step* s = &steps_[at];
    const bool merges =
        at + 3 <= steps_.size() && s[0].code == kItem && uses[s->result] == 2 &&
        s[1].code == kTypeIs && s[1].first == s->result && s[1].expected &&
        blank_[s[1].second] == (PyObject*)&PyODict_Type &&
        s[2].code == kTrue && s[2].first == s->result && !s[2].expected;
    const Step merged{kEmptyItem, true, int(at), 0, s->first, s->second, 0, 3};
    plan_.push_back(merges ? merged : *s);
    return merges ? 3 : 1;
  }

  static int is_empty_item(const Step& step, PyObject* const* r) {
    if (!PyDict_CheckExact(r[step.first])) return 0;
    PyObject* item = PyDict_GetItemWithError(r[step.first], r[step.second]);
    if (!item) return PyErr_Occurred() ? -1 : 0;
    return PyODict_CheckExact(item) && PyDict_GET_SIZE(item) == 0;
  }

  int perform(const Step& step, PyObject** r) const {
    if (step.code > kCall) return test(step, r[step.first], r[step.second]);
    return (r[step.result] = compute(step, r)) ? step.expected : -1;
  }

  static PyObject* miss(const Step& step, bool raised) {
    if (raised && PyErr_Occurred()) {
      bool expected = false;
      for (auto* kind : {PyExc_LookupError, PyExc_AttributeError, PyExc_ArithmeticError,
                         PyExc_ValueError, PyExc_TypeError, PyExc_RuntimeError}) {
        expected = expected || PyErr_ExceptionMatches(kind);
      }
      if (!expected) return nullptr;
      PyErr_Clear();
    }
    return PyLong_FromLong(step.line);
  }

  PyObject* compute(const Step& step, PyObject* const* r) const {
    PyObject *first = r[step.first], *second = r[step.second];
    switch (step.code) {
      case kItem:
        if (PyDict_CheckExact(first)) return Py_XNewRef(PyDict_GetItemWithError(first, second));
        return PyObject_GetItem(first, second);
      case kAttribute:
        return PyObject_GetAttr(first, second);
      case kCode:
      case kGlobals:
        if (!PyFunction_Check(first)) return PyObject_GetAttr(first, second);
        return Py_NewRef(
            step.code == kCode ? PyFunction_GET_CODE(first) : PyFunction_GET_GLOBALS(first));
      case kList:
        return PySequence_List(first);
      case kLength: {
        const auto length = PyObject_Size(first);
        return length < 0 ? nullptr : PyLong_FromSsize_t(length);
      }
      case kTuple: {
        PyObject* tuple = PyTuple_New(step.count);
        for (int i = 0; tuple && i < step.count; i++) {
          PyTuple_SET_ITEM(tuple, i, Py_NewRef(r[rest_[step.rest + i]]));
        }
        return tuple;
      }
      default: {
        c10::SmallVector<PyObject*, 8> args;
        for (int i = 0; i < step.count; i++) args.push_back(r[rest_[step.rest + i]]);
        return PyObject_Vectorcall(first, args.data(), args.size(), nullptr);
      }
    }
  }

  // 1 or 0, or -1 for an error.
  int test(const Step& step, PyObject* first, PyObject* second) const {
    switch (step.code) {
      case kTypeIs:
        return reinterpret_cast<PyObject*>(Py_TYPE(first)) == second;
      case kIs:
        return first == second;
      case kEquals:
        return PyObject_RichCompareBool(first, second, Py_EQ);
      case kContains:
        if (PyDict_CheckExact(first)) return PyDict_Contains(first, second);
        return PySequence_Contains(first, second);
      case kTrue:
        return PyObject_IsTrue(first);
      case kHasLength: {
        const auto length = PyObject_Size(first);
        return length < 0 ? -1 : length == PyLong_AsSsize_t(second);
      }
      case kHasKeys:
        return has_keys(first, second);
      case kHasMro:
        return PyType_Check(first) && reinterpret_cast<PyTypeObject*>(first)->tp_mro == second;
      default:
        return is_tensor(first) ? test_tensor(step, unpack(first)) : -1;
    }
  }

  static int has_keys(PyObject* mapping, PyObject* keys) {
    PyObject* iterator = PyObject_GetIter(mapping);
    if (!iterator) return -1;
    const Ref owner(iterator);
    for (auto* expected : items(keys)) {
      PyObject* key = PyIter_Next(iterator);
      const int equal =
          key && PyUnicode_CheckExact(key) ? PyObject_RichCompareBool(key, expected, Py_EQ) : -1;
      Py_XDECREF(key);
      if (equal != 1) return equal;
    }
    return PyObject_Size(mapping) == PySequence_Fast_GET_SIZE(keys);
  }

  int test_tensor(const Step& step, const at::Tensor& tensor) const {
    const int64_t* wanted = rest_.data() + step.rest;
    const at::Device device{at::DeviceType(wanted[kDeviceType]),
                            at::DeviceIndex(wanted[kDeviceIndex])};
    if (int64_t(tensor.scalar_type()) != wanted[kDtype] || tensor.layout() != at::kStrided ||
        !(device.is_cpu() ? tensor.is_cpu() : tensor.device() == device) ||
        tensor.requires_grad() != bool(wanted[kRequiresGrad])) {
      return 0;
    }
    const int64_t rank = wanted[kRank];
    return rank < 0 ||
           (!tensor.is_nested() && tensor.sizes() == at::IntArrayRef(wanted + kSizes, rank) &&
            tensor.strides() == at::IntArrayRef(wanted + kSizes + rank, rank));
  }

  Ref constants_;
  Py_ssize_t arity_;
  size_t first_owned_;
  std::vector<PyObject*> blank_;
  std::vector<Step> steps_, plan_;
  std::vector<int64_t> rest_, exported_;
};

// Returns a function that takes a segment's state.
inline PyObject* load_guards(PyObject* const* args) {
  static constexpr const char* kName = nullptr;
  static constexpr auto guards_in = [](PyObject* capsule) {
    return static_cast<Guards*>(PyCapsule_GetPointer(capsule, kName));
  };
  PyObject* (*run)(PyObject*, PyObject* const*, Py_ssize_t) =
      [](PyObject* self, PyObject* const* state, Py_ssize_t count) -> PyObject* {
    try {
      return guards_in(self)->run(state, count);
    } catch (const PythonError&) {
    } catch (...) {
      torch::translate_exception_to_python(std::current_exception());
    }
    return nullptr;
  };
  static PyMethodDef method = {"guards", (PyCFunction)(void*)run, METH_FASTCALL, nullptr};
  const Ref capsule(PyCapsule_New(new Guards(args[0]), kName, [](PyObject* o) { delete guards_in(o); }));
  return PyCFunction_New(&method, capsule);
}

}  // namespace dy2st
