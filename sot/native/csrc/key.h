// The key of a call, as its structure and its sizes. It tells apart
// at least the calls that `keys.describe` does.

#pragma once

#include "objects.h"
#include "switches.h"

#include <ATen/Parallel.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <bitset>

namespace at::autocast {
ScalarType get_autocast_dtype(DeviceType);
}

namespace dy2st {

// Bytes, and the Python objects that are compared beside them.
class KeyPart {
 public:
  // Small values take one byte, which keeps hashing the key cheap.
  void put(uint64_t value) {
    for (; value >= 128; value >>= 7) bytes_.push_back(static_cast<char>(value | 128));
    bytes_.push_back(static_cast<char>(value));
  }

  static void decode(PyObject* bytes, std::vector<int64_t>& values) {
    TORCH_CHECK_TYPE(PyBytes_Check(bytes), "expected the sizes of a key");
    values.clear();
    uint64_t value = 0, shift = 0;
    for (uint8_t byte : std::string_view(PyBytes_AS_STRING(bytes), PyBytes_GET_SIZE(bytes))) {
      value |= uint64_t(byte & 127) << shift % 64;
      if (byte < 128) values.push_back(std::exchange(value, 0));
      shift = byte < 128 ? 0 : shift + 7;
    }
  }

  size_t length() const { return bytes_.size(); }

  void hold(PyObject* object) { objects_.push_back(object); }

  Ref finish() {
    Ref bytes(PyBytes_FromStringAndSize(bytes_.data(), bytes_.size()));
    if (objects_.empty()) return Ref(bytes.share());
    Ref part(PyTuple_New(objects_.size() + 1));
    PyTuple_SET_ITEM(part.object, 0, bytes.share());
    for (size_t i = 0; i < objects_.size(); i++) {
      PyTuple_SET_ITEM(part.object, i + 1, Py_NewRef(objects_[i]));
    }
    return Ref(part.share());
  }

 private:
  c10::SmallVector<char, 2048> bytes_;
  c10::SmallVector<PyObject*, 8> objects_;
};

class Key {
 public:
  void add_input(PyObject* value, bool pinned) {
    if (!PyFloat_CheckExact(value) && !PyLong_CheckExact(value)) return add(value);
    put(kNumber, Py_TYPE(value));
    if (pinned && PyLong_CheckExact(value)) pinned_.push_back(value);
  }

  // The ints among the inputs come last, so pinning one changes nothing before them.
  PyObject* finish() {
    for (PyObject* value : pinned_) add_size(value);
    add_modes();
    return PyTuple_Pack(2, structure_.finish().object, sizes_.finish().object);
  }

 private:
  enum Tag { kNumber, kSequence, kObject, kOddTensor, kTensor, kTensorOfLastKind, kHugeSize };
  struct Seen {
    const c10::StorageImpl* storage;
    const c10::TensorImpl* tensor;
  };

  template <class... Values>
  void put(Values... values) {
    (structure_.put((uint64_t)values), ...);
  }

  void add(PyObject* value) {
    if (is_tensor(value)) return add_tensor(value);
    if (is_sequence(value)) {
      put(kSequence, Py_TYPE(value), items(value).size());
      for (auto* item : items(value)) add(item);
      return;
    }
    // A region refuses other types, so their values do not matter.
    put(kObject, Py_TYPE(value));
    if (PyLong_CheckExact(value)) return add_size(value);
    if (PyBool_Check(value) || PyUnicode_CheckExact(value) ||
        THPDtype_Check(value) || THPDevice_Check(value) || THPLayout_Check(value) ||
        THPMemoryFormat_Check(value) || (PyObject*)Py_TYPE(value) == THPGeneratorClass) {
      structure_.hold(value);
    }
  }

  void add_size(PyObject* value) {
    int overflow = 0;
    const int64_t size = PyLong_AsLongLongAndOverflow(value, &overflow);
    sizes_.put(overflow ? 0 : size);
    if (!overflow) return;
    put(kHugeSize, sizes_.length());
    structure_.hold(value);
  }

  void add_tensor(PyObject* value) {
    const at::Tensor& tensor = unpack(value);
    const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    auto* type = reinterpret_cast<PyObject*>(Py_TYPE(value));
    const auto keys = impl->key_set();
    if ((type != THPVariableClass && type != ParameterClass) || !keys.has(c10::DispatchKey::Dense) ||
        impl->is_nested() || !impl->has_storage() ||
        (impl->numel() && !impl->unsafe_storage().nbytes())) {
      return put(kOddTensor);
    }
    const bool has_tangent = impl->autograd_meta() && tensor._fw_grad(0).defined();
    const uint64_t kind = static_cast<uint64_t>(tensor.scalar_type()) << 16 |
        static_cast<uint8_t>(impl->device().index()) << 8 | has_tangent << 1 | impl->requires_grad();
    if (keys == last_keys_ && kind == last_kind_) {
      put(kTensorOfLastKind);
    } else {
      put(kTensor, keys.raw_repr(), kind);
      last_keys_ = keys;
      last_kind_ = kind;
    }
    put(impl->dim());
    for (int64_t size : impl->sizes()) sizes_.put(size);
    for (int64_t stride : impl->strides()) sizes_.put(stride);
    add_aliasing(impl);
    on_cuda_ |= impl->is_cuda();
  }

  void add_aliasing(const c10::TensorImpl* tensor) {
    const auto* storage = tensor->unsafe_storage().unsafeGetStorageImpl();
    const size_t bit = (reinterpret_cast<uintptr_t>(storage) * 0x9E3779B97F4A7C15ull) >> 50;
    if (maybe_seen_[bit]) {
      for (size_t i = 0; i < seen_.size(); i++) {
        if (seen_[i].storage != storage) continue;
        size_t same = i;
        while (same < seen_.size() && seen_[same].tensor != tensor) same++;
        put(i + 1, same);
        sizes_.put(tensor->storage_offset() - seen_[i].tensor->storage_offset());
        return seen_.push_back({storage, tensor});
      }
    }
    put(0);
    maybe_seen_[bit] = true;
    seen_.push_back({storage, tensor});
  }

  // The default device is a torch function mode. A region refuses any other.
  void add_function_modes() {
    using Stack = at::impl::PythonTorchFunctionTLS;
    const int64_t count = at::impl::torch_function_mode_enabled() ? Stack::stack_len() : 0;
    put(count);
    for (int64_t i = 0; i < count; i++) {
      const auto& held = Stack::get_stack_at(i);
      PyObject* mode = held->ptr(&held->pyinterpreter());
      put(Py_TYPE(mode));
      if (std::string_view(Py_TYPE(mode)->tp_name) != "DeviceContext") continue;
      Ref device = field(mode, "device");
      if (!THPDevice_Check(device)) continue;
      const at::Device& chosen = reinterpret_cast<THPDevice*>(device.object)->device;
      put(chosen.type(), chosen.index());
    }
  }

  void add_modes() {
    add_function_modes();
    const auto local = c10::impl::tls_local_dispatch_key_set();
    const auto put_switches = [this](auto... values) { put(values...); };
    put(local.included_.raw_repr(), local.excluded_.raw_repr(), c10::GradMode::is_enabled(),
        c10::get_default_dtype_as_scalartype(),
        at::autocast::get_autocast_dtype(at::kCPU), at::get_num_threads());
    read_common_switches(put_switches);
    for (PyObject* filter : raising_filters()) structure_.hold(filter);
    if (!on_cuda_) return;
    put(c10::impl::getDeviceGuardImpl(at::kCUDA)->getDevice().index(),
        at::autocast::get_autocast_dtype(at::kCUDA));
    read_cuda_switches(put_switches);
  }

  KeyPart structure_, sizes_;
  c10::SmallVector<Seen, 256> seen_;
  c10::SmallVector<PyObject*, 8> pinned_;
  std::bitset<1 << 14> maybe_seen_;
  c10::DispatchKeySet last_keys_;
  uint64_t last_kind_ = 0;
  bool on_cuda_ = false;
};

}  // namespace dy2st
