// The global switches that change a kernel, its result or its errors.
// `sot/private_torch/switches.py` lists the same ones, and a test flips each.

#pragma once

#include "objects.h"

#include <ATen/Context.h>

#include <limits>

namespace torch::tensors {
c10::DispatchKey get_default_dispatch_key();
}

// For a switch that not every release of torch has.
#define IF_PRESENT(getter) \
  [](auto& c) { if constexpr (requires { c.getter(); }) return c.getter(); else return 0; }(context)

namespace dy2st {

bool flushes_denormals() {
  volatile double tiny = std::numeric_limits<double>::denorm_min();
  return tiny * 2 == 0;
}

template <class Put>
void read_precisions(at::Float32Backend backend, Put put) {
  for (auto op : {at::Float32Op::MATMUL, at::Float32Op::CONV, at::Float32Op::RNN}) {
    put(at::globalContext().float32Precision(backend, op));
  }
}

template <class Put>
void read_common_switches(Put put) {
  auto& context = at::globalContext();
  put(context.deterministicAlgorithms(), context.deterministicAlgorithmsWarnOnly(),
      context.deterministicFillUninitializedMemory(), torch::tensors::get_default_dispatch_key(),
      flushes_denormals(), context.userEnabledMkldnn(), context.deterministicMkldnn(),
      context.userEnabledNNPACK(), context.allowFP16ReductionCPU(), context.userEnabledFlashSDP(),
      context.userEnabledMathSDP(), context.allowFP16BF16ReductionMathSDP());
  for (auto backend : context.sDPPriorityOrder()) put(backend);
  read_precisions(at::Float32Backend::MKLDNN, put);
}

// The warning filters up to the last one that raises. They are borrowed from the current list.
c10::ArrayRef<PyObject*> raising_filters() {
  static PyObject* module = Ref(PyImport_ImportModule("warnings")).share();
  static PyObject* name = PyUnicode_InternFromString("filters");
  static const bool by_context =
      PyObject_HasAttrString(module, "_use_context") && integer(field(module, "_use_context"));
  Ref list(by_context ? PyObject_CallMethod(module, "_get_filters", nullptr)
                      : PyObject_GetAttr(module, name));
  auto filters = items(list);
  for (; !filters.empty(); filters = filters.slice(0, filters.size() - 1)) {
    PyObject* action = items(filters.back()).at(0);
    const bool may_be = PyUnicode_Check(action) && PyUnicode_GET_LENGTH(action) == 5;
    if (may_be && PyUnicode_CompareWithASCIIString(action, "error") == 0) break;
  }
  return filters;
}

// A getter of `torch._C`, for a switch whose C++ interface needs CUDA's headers. Absent, it gives 0.
class Getter {
 public:
  explicit Getter(const char* name)
      : function_(PyObject_GetAttrString(Ref(PyImport_ImportModule("torch._C")), name)) {
    PyErr_Clear();
  }
  int64_t operator()() const { return function_ ? integer(Ref(PyObject_CallNoArgs(function_))) : 0; }

 private:
  PyObject* function_;
};

template <class Put>
void read_cuda_switches(Put put) {
  auto& context = at::globalContext();
  put(context.userEnabledCuDNN(), context.benchmarkCuDNN(), context.benchmarkLimitCuDNN(),
      context.deterministicCuDNN(), IF_PRESENT(cudnnDepthwiseKernel), context.immediateMiopen(),
      context.userEnabledMemEfficientSDP(), context.userEnabledCuDNNSDP(),
      IF_PRESENT(userEnabledFA3SDP), context.userEnabledOverrideableSDP(),
      context.allowFP16ReductionCuBLAS(), context.allowBF16ReductionCuBLAS(),
      context.allowFP16AccumulationCuBLAS(), IF_PRESENT(preferCublasltGroupedGemm),
      context.blasPreferredBackend(), context.linalgPreferredBackend(),
      context._SMCarveout_EXPERIMENTAL().value_or(-1));
  read_precisions(at::Float32Backend::CUDA, put);
  static const Getter getters[] = {
      Getter("_cuda_tunableop_is_enabled"), Getter("_cuda_tunableop_tuning_is_enabled"),
      Getter("_cuda_getCublasWorkspaceSize"), Getter("_cuda_getCublasLtWorkspaceSize")};
  for (const Getter& getter : getters) put(getter());
}

}  // namespace dy2st
