// Reading Python objects, and the few names of torch's Python binding that the runtime needs.
// They are declared here because torch's pybind headers would take most of the build time.

#pragma once

#include <Python.h>

#include <ATen/core/Tensor.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/Layout.h>
#include <torch/csrc/MemoryFormat.h>

extern PyObject* THPVariableClass;
extern PyObject* ParameterClass;
PyObject* THPVariable_Wrap(const at::TensorBase&);
namespace torch {
void translate_exception_to_python(const std::exception_ptr&);
}

namespace dy2st {

struct PythonError {};

struct Ref {
  PyObject* object;
  explicit Ref(PyObject* owned) : object(owned) {
    if (!owned) throw PythonError{};
  }
  Ref(const Ref&) = delete;
  ~Ref() { Py_DECREF(object); }
  operator PyObject*() const { return object; }
  PyObject* share() const { return Py_NewRef(object); }
};

struct TensorObject {
  PyObject_HEAD
  at::Tensor tensor;
};

bool is_tensor(PyObject* o) {
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(o));
  return type == ParameterClass || PyObject_TypeCheck(o, (PyTypeObject*)THPVariableClass);
}
const at::Tensor& unpack(PyObject* o) { return reinterpret_cast<TensorObject*>(o)->tensor; }
bool is_sequence(PyObject* o) { return PyTuple_Check(o) || PyList_Check(o); }
c10::ArrayRef<PyObject*> items(PyObject* o) {
  TORCH_CHECK_TYPE(is_sequence(o), "expected a list or a tuple");
  return {PySequence_Fast_ITEMS(o), static_cast<size_t>(PySequence_Fast_GET_SIZE(o))};
}
Ref field(PyObject* o, const char* name) { return Ref(PyObject_GetAttrString(o, name)); }
int64_t integer(PyObject* o) {
  int64_t value = PyLong_AsLongLong(o);
  if (value == -1 && PyErr_Occurred()) throw PythonError{};
  return value;
}
int64_t optional_index(PyObject* o) { return o == Py_None ? -1 : integer(o); }
std::vector<int64_t> integers(PyObject* o) {
  std::vector<int64_t> values;
  for (auto* item : items(o)) values.push_back(integer(item));
  return values;
}
std::string text(PyObject* o) {
  const char* value = PyUnicode_AsUTF8(o);
  if (!value) throw PythonError{};
  return value;
}
at::Scalar number(PyObject* o) {
  if (PyBool_Check(o)) return o == Py_True;
  if (PyLong_Check(o)) return integer(o);
  if (PyFloat_Check(o)) return PyFloat_AS_DOUBLE(o);
  TORCH_CHECK_TYPE(PyComplex_Check(o), "expected a number, not ", Py_TYPE(o)->tp_name);
  return c10::complex<double>(PyComplex_RealAsDouble(o), PyComplex_ImagAsDouble(o));
}

}  // namespace dy2st
