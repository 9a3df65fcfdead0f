// Tell Python when torch's CUDA allocator takes more of the device's memory.

#pragma once

#include "objects.h"

#include <c10/util/Registry.h>

#include <atomic>

// As in `c10/cuda/CUDACachingAllocator.h`, which needs CUDA's headers.
namespace c10 {
struct FreeMemoryCallback {
  virtual ~FreeMemoryCallback() = default;
  virtual bool Execute() = 0;
};
__attribute__((weak, visibility("default")))
Registry<std::string, std::unique_ptr<FreeMemoryCallback>>* FreeCudaMemoryCallbacksRegistry();
}  // namespace c10

namespace dy2st {

// The allocator calls it on each miss of its cache, under its lock and without the GIL. So the
// watcher is called later, by the main thread, as a signal's handler would be.
struct Growth : c10::FreeMemoryCallback {
  static inline PyObject* watcher = nullptr;
  static inline std::atomic<bool> is_pending = false;

  bool Execute() override {
    if (Py_IsInitialized() && !is_pending.exchange(true) && Py_AddPendingCall(tell, nullptr) < 0) {
      is_pending = false;
    }
    return false;
  }

  static int tell(void*) {
    is_pending = false;
    if (PyObject* result = PyObject_CallNoArgs(watcher)) Py_DECREF(result);
    else if (!PyErr_ExceptionMatches(PyExc_Exception)) return -1;  // an interrupt goes on
    else PyErr_WriteUnraisable(watcher);
    return 0;
  }

  // The registry has no lock, so no other thread may be allocating. Only the first call counts.
  static void watch(PyObject* callable) {
    if (watcher || !c10::FreeCudaMemoryCallbacksRegistry) return;
    watcher = Py_NewRef(callable);
    c10::FreeCudaMemoryCallbacksRegistry()->Register("dy2st", [] { return std::make_unique<Growth>(); });
  }
};

}  // namespace dy2st
