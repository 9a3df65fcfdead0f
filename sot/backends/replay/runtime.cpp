// The native half of the replay layer: `describe` makes a call's key, and `run` replays a host
// program through the boxed dispatcher, without the GIL.
//
// Each buffer is a storage that owns nothing, and each view a tensor made once on it. A call only
// points the storages at memory: the caller's inputs, the arena, or what a kernel returned.
//
// Torch's pybind headers would take most of the build time, so their few names are declared here.

#include <Python.h>

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/Layout.h>
#include <torch/csrc/MemoryFormat.h>

#include <atomic>
#include <bitset>

extern PyObject* THPVariableClass;
extern PyObject* ParameterClass;
PyObject* THPVariable_Wrap(const at::TensorBase&);
namespace torch {
void translate_exception_to_python(const std::exception_ptr&);
}
namespace at::autocast {
ScalarType get_autocast_dtype(DeviceType);
}

namespace {

// Python objects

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

template <PyObject* (*function)(PyObject* const*), Py_ssize_t arity>
PyObject* exported(PyObject*, PyObject* const* args, Py_ssize_t count) {
  try {
    TORCH_CHECK_TYPE(count == arity, "expected ", arity, " arguments");
    return function(args);
  } catch (const PythonError&) {
  } catch (...) {
    torch::translate_exception_to_python(std::current_exception());
  }
  return nullptr;
}

// Keys

class Key {
 public:
  void add_input(PyObject* value, bool pinned) {
    if (PyFloat_CheckExact(value) || (PyLong_CheckExact(value) && !pinned)) {
      put(kVarying, Py_TYPE(value));
    } else {
      add(value);
    }
  }

  PyObject* finish() {
    add_modes();
    Ref bytes(PyBytes_FromStringAndSize(bytes_.data(), bytes_.size()));
    if (objects_.empty()) return bytes.share();
    Ref key(PyTuple_New(objects_.size() + 1));
    PyTuple_SET_ITEM(key.object, 0, bytes.share());
    for (size_t i = 0; i < objects_.size(); i++) {
      PyTuple_SET_ITEM(key.object, i + 1, Py_NewRef(objects_[i]));
    }
    return key.share();
  }

 private:
  enum Tag { kVarying, kSequence, kObject, kOddTensor, kTensor, kTensorOfLastKind };
  struct Seen {
    const c10::StorageImpl* storage;
    const c10::TensorImpl* tensor;
  };

  // Small values take one byte, which keeps hashing the key cheap.
  void put_one(uint64_t value) {
    for (; value >= 128; value >>= 7) bytes_.push_back(static_cast<char>(value | 128));
    bytes_.push_back(static_cast<char>(value));
  }
  template <class... Values>
  void put(Values... values) {
    (put_one((uint64_t)values), ...);
  }

  void add(PyObject* value) {
    if (is_tensor(value)) return add_tensor(value);
    if (is_sequence(value)) {
      put(kSequence, Py_TYPE(value), items(value).size());
      for (auto* item : items(value)) add(item);
      return;
    }
    // The layer refuses other types, so their values do not matter.
    put(kObject, Py_TYPE(value));
    if (PyLong_CheckExact(value) || PyBool_Check(value) || PyUnicode_CheckExact(value) ||
        THPDtype_Check(value) || THPDevice_Check(value) || THPLayout_Check(value) ||
        THPMemoryFormat_Check(value) || (PyObject*)Py_TYPE(value) == THPGeneratorClass) {
      objects_.push_back(value);
    }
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
    for (int64_t size : impl->sizes()) put(size);
    for (int64_t stride : impl->strides()) put(stride);
    add_aliasing(impl);
    on_accelerator_ |= !impl->is_cpu();
  }

  void add_aliasing(const c10::TensorImpl* tensor) {
    const auto* storage = tensor->unsafe_storage().unsafeGetStorageImpl();
    const size_t bit = (reinterpret_cast<uintptr_t>(storage) * 0x9E3779B97F4A7C15ull) >> 50;
    if (maybe_seen_[bit]) {
      for (size_t i = 0; i < seen_.size(); i++) {
        if (seen_[i].storage != storage) continue;
        size_t same = i;
        while (same < seen_.size() && seen_[same].tensor != tensor) same++;
        put(i + 1, same, tensor->storage_offset() - seen_[i].tensor->storage_offset());
        return seen_.push_back({storage, tensor});
      }
    }
    put(0);
    maybe_seen_[bit] = true;
    seen_.push_back({storage, tensor});
  }

  void add_modes() {
    auto& context = at::globalContext();
    const auto local = c10::impl::tls_local_dispatch_key_set();
    put(local.included_.raw_repr(), local.excluded_.raw_repr(), c10::GradMode::is_enabled(),
        at::impl::torch_function_mode_enabled(), c10::get_default_dtype_as_scalartype(),
        at::autocast::get_autocast_dtype(at::kCPU), at::get_num_threads(),
        context.deterministicAlgorithms(), context.userEnabledMkldnn(),
        context.userEnabledFlashSDP(), context.userEnabledMathSDP(),
        context.allowFP16BF16ReductionMathSDP());
    for (auto backend : context.sDPPriorityOrder()) put(backend);
    if (!on_accelerator_) return;
    put(at::autocast::get_autocast_dtype(at::kCUDA), context.userEnabledCuDNN(),
        context.benchmarkCuDNN(), context.deterministicCuDNN(),
        context.userEnabledMemEfficientSDP(), context.userEnabledCuDNNSDP(),
        context.allowFP16ReductionCuBLAS(), context.allowBF16ReductionCuBLAS(),
        context.allowFP16AccumulationCuBLAS());
    for (auto op : {at::Float32Op::MATMUL, at::Float32Op::CONV, at::Float32Op::RNN}) {
      put(context.float32Precision(at::Float32Backend::CUDA, op));
    }
  }

  c10::SmallVector<char, 2048> bytes_;
  c10::SmallVector<PyObject*, 8> objects_;
  c10::SmallVector<Seen, 256> seen_;
  std::bitset<1 << 14> maybe_seen_;
  c10::DispatchKeySet last_keys_;
  uint64_t last_kind_ = 0;
  bool on_accelerator_ = false;
};

PyObject* describe(PyObject* const* args) {
  const auto inputs = items(args[0]);
  TORCH_CHECK_VALUE(PyBytes_Size(args[1]) == (Py_ssize_t)inputs.size(), "wrong number of inputs");
  Key key;
  for (size_t i = 0; i < inputs.size(); i++) key.add_input(inputs[i], PyBytes_AS_STRING(args[1])[i]);
  return key.finish();
}

// Programs. The structures mirror those of `sot/ir/plan.py` and `host_program.py`.

struct View {
  int64_t buffer = -1, offset = 0;
  std::vector<int64_t> size, stride;

  View() = default;
  explicit View(PyObject* o)
      : buffer(integer(field(o, "buffer"))), offset(integer(field(o, "offset"))),
        size(integers(field(o, "size"))), stride(integers(field(o, "stride"))) {}

  bool describes(const at::Tensor& tensor) const {
    if (!tensor.defined() || tensor.sizes() != size) return false;
    for (size_t d = 0; d < size.size(); d++) {
      if (size[d] > 1 && tensor.strides()[d] != stride[d]) return tensor.numel() == 0;
    }
    return tensor.storage_offset() == 0;
  }
};

at::Tensor make_tensor(c10::Storage storage, caffe2::TypeMeta dtype, const View& view) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.size, view.stride, view.offset);
  return tensor;
}

c10::Storage allocate(size_t nbytes) {
  return c10::Storage(c10::Storage::use_byte_size_t(), nbytes, c10::GetCPUAllocator(), true);
}

void store(const at::Tensor& tensor, const at::Scalar& value) {
  void* data = tensor.mutable_data_ptr();
  if (value.isBoolean()) *static_cast<bool*>(data) = value.toBool();
  else if (value.isFloatingPoint()) *static_cast<double*>(data) = value.toDouble();
  else if (value.isComplex()) *static_cast<c10::complex<double>*>(data) = value.toComplexDouble();
  else *static_cast<int64_t*>(data) = value.toLong();
}

// A Python number where the schema says Tensor. Its mark keeps it out of type promotion.
at::Tensor wrapped_number(const at::Scalar& value) {
  const auto dtype = c10::scalarTypeToTypeMeta(value.type());
  auto tensor = make_tensor(allocate(dtype.itemsize()), dtype, View());
  tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  store(tensor, value);
  return tensor;
}

struct Buffer {
  c10::Storage window, owner;
  caffe2::TypeMeta dtype;
  int64_t input, lead;  // the input's first element lies `lead` elements into the buffer
  bool written = false;

  void point_at(const void* data) {
    window.set_data_ptr_noswap(c10::DataPtr(const_cast<void*>(data), c10::Device(c10::kCPU)));
  }
  void own(c10::Storage storage) {
    owner = std::move(storage);
    point_at(owner.data());
  }
};

struct Step {
  c10::OperatorHandle op;
  std::vector<c10::IValue> arguments;
  std::vector<View> adopted;
  std::vector<int64_t> allocated, freed;
};

struct Slot {
  size_t step, argument, slot;
  bool as_tensor;
};

struct Output {
  enum Relation { kSame, kView, kDetached };
  View view;
  int64_t relation, input, input_offset;
};

struct Warnings : c10::WarningHandler {
  std::vector<std::string> messages;
  void process(const c10::Warning& warning) override { messages.push_back(warning.msg()); }
};

thread_local int64_t failed_step = -1;
thread_local bool diverged = false;

class Program {
 public:
  explicit Program(PyObject* program) : arena_(integer(field(program, "arena"))) {
    c10::InferenceMode no_autograd_keys;
    Ref plan = field(program, "plan"), known(PyDict_New());
    read_buffers(program, plan);
    Ref steps = field(program, "steps");
    for (auto* step : items(steps)) read_step(step, known);
    read_outputs(plan);
    views_.clear();
  }

  // Returns None, having done nothing, if the program is in use or cannot take these numbers.
  PyObject* run(PyObject* inputs, PyObject* numbers) {
    if (busy_.exchange(true)) Py_RETURN_NONE;
    struct Release {
      Program& program;
      ~Release() {
        for (int64_t buffer : program.owned_) program.buffers_[buffer].owner = {};
        program.stack_.clear();
        program.tensors_.clear();
        program.held_.clear();
        program.busy_ = false;
      }
    } release{*this};
    if (!set_numbers(numbers)) Py_RETURN_NONE;
    collect(inputs);
    TORCH_CHECK_VALUE(tensors_.size() == input_count_, "wrong number of input tensors");
    bind_inputs();
    Warnings warnings;
    execute(warnings);
    for (const auto& message : warnings.messages) {
      if (PyErr_WarnEx(PyExc_UserWarning, message.c_str(), 1) < 0) throw PythonError{};
    }
    return build_outputs();
  }

 private:
  void read_buffers(PyObject* program, PyObject* plan) {
    Ref buffers = field(plan, "buffers"), placed = field(program, "placed");
    for (auto* buffer : items(buffers)) {
      const int64_t index = buffers_.size(), input = optional_index(field(buffer, "input"));
      Ref dtype = field(buffer, "dtype");
      c10::Storage window(c10::Storage::use_byte_size_t(), integer(field(buffer, "nbytes")),
                          c10::DataPtr(nullptr, c10::Device(c10::kCPU)));
      buffers_.push_back({window, {}, c10::scalarTypeToTypeMeta(((THPDtype*)dtype.object)->scalar_type),
                          input, View(field(buffer, "root")).offset});
      if (auto* offset = PyDict_GetItem(placed, Ref(PyLong_FromLongLong(index)))) {
        placed_.emplace_back(index, integer(offset));
      } else {
        (input < 0 ? owned_ : bound_).push_back(index);
      }
    }
    for (int64_t buffer : integers(field(program, "written"))) buffers_.at(buffer).written = true;
    bumped_ = integers(field(plan, "bumped"));
    input_count_ = items(field(plan, "inputs")).size();
  }

  void read_step(PyObject* step, PyObject* known) {
    auto op = c10::Dispatcher::singleton().findSchemaOrThrow(
        text(field(step, "name")).c_str(), text(field(step, "overload")).c_str());
    Ref given = field(step, "arguments"), adopted = field(step, "adopted");
    Step result{op, {}, {}, integers(field(step, "allocated")), integers(field(step, "freed"))};
    for (const auto& argument : op.schema().arguments()) {
      PyObject* value = PyDict_GetItemString(given, argument.name().c_str());
      if (!value) {
        TORCH_CHECK_TYPE(argument.default_value(), "no value for ", argument.name());
        result.arguments.push_back(*argument.default_value());
      } else if (PyObject_HasAttrString(value, "slot")) {
        const bool as_tensor = argument.type()->kind() == c10::TypeKind::TensorType;
        const size_t slot = integer(field(value, "slot"));
        slots_.push_back({steps_.size(), result.arguments.size(), slot, as_tensor});
        result.arguments.emplace_back();
      } else {
        result.arguments.push_back(convert(value, argument.type(), known));
      }
    }
    for (auto* view : items(adopted)) result.adopted.push_back(view == Py_None ? View() : View(view));
    steps_.push_back(std::move(result));
  }

  c10::IValue convert(PyObject* value, const c10::TypePtr& type, PyObject* known) {
    using Kind = c10::TypeKind;
    if (type->kind() == Kind::TensorType) return operand(value, known);
    if (value == Py_None) return {};
    if (type->kind() == Kind::OptionalType) return convert(value, type->containedType(0), known);
    if (type->kind() == Kind::ListType) {
      c10::impl::GenericList list(type->containedType(0));
      for (auto* item : items(value)) list.push_back(convert(item, type->containedType(0), known));
      return list;
    }
    if (THPDtype_Check(value)) return ((THPDtype*)value)->scalar_type;
    if (THPLayout_Check(value)) return ((THPLayout*)value)->layout;
    if (THPMemoryFormat_Check(value)) return ((THPMemoryFormat*)value)->memory_format;
    if (THPDevice_Check(value)) return ((THPDevice*)value)->device;
    if (type->kind() == Kind::GeneratorType) return ((THPGenerator*)value)->cdata;
    if (type->kind() == Kind::StringType) return text(value);
    if (type->kind() == Kind::FloatType) return number(value).toDouble();
    return number(value);
  }

  at::Tensor operand(PyObject* value, PyObject* known) {
    if (value == Py_None) return {};
    if (is_tensor(value)) return unpack(value);
    if (!PyObject_HasAttrString(value, "buffer")) return wrapped_number(number(value));
    if (auto* index = PyDict_GetItem(known, value)) return views_[integer(index)];
    if (PyDict_SetItem(known, value, Ref(PyLong_FromSize_t(views_.size()))) < 0) throw PythonError{};
    const View view(value);
    const Buffer& buffer = buffers_.at(view.buffer);
    return views_.emplace_back(make_tensor(buffer.window, buffer.dtype, view));
  }

  void read_outputs(PyObject* plan) {
    Ref bases(PyDict_Values(field(plan, "bases")));
    Ref outputs = field(plan, "outputs"), inputs = field(plan, "inputs");
    for (auto* base : items(bases)) bases_.emplace_back(base);
    for (auto* output : items(outputs)) {
      const int64_t input = optional_index(field(output, "input"));
      outputs_.push_back({View(field(output, "view")), integer(field(field(output, "relation"), "value")),
                          input, input < 0 ? 0 : View(items(inputs)[input]).offset});
    }
  }

  bool set_numbers(PyObject* numbers) {
    for (const Slot& slot : slots_) {
      PyObject* given = items(numbers).at(slot.slot);
      int overflow = 0;
      if (PyLong_Check(given)) PyLong_AsLongLongAndOverflow(given, &overflow);
      if (overflow) return false;
      c10::IValue& argument = steps_[slot.step].arguments[slot.argument];
      if (!slot.as_tensor) argument = number(given);
      else if (argument.isNone()) argument = wrapped_number(number(given));
      else store(argument.toTensor(), number(given));
    }
    return true;
  }

  void collect(PyObject* values) {
    for (auto* value : items(values)) {
      if (is_tensor(value)) tensors_.push_back(unpack(value));
      else if (is_sequence(value)) collect(value);
    }
  }

  void bind_inputs() {
    for (int64_t index : bound_) {
      Buffer& buffer = buffers_[index];
      const at::Tensor& tensor = tensors_[buffer.input];
      // Another thread may assign to `.data` while the GIL is released.
      const c10::Storage& storage = held_.emplace_back(tensor.storage());
      const void* data = buffer.written ? storage.mutable_data() : storage.data();
      const int64_t start = (tensor.storage_offset() - buffer.lead) * buffer.dtype.itemsize();
      buffer.point_at(data ? static_cast<const char*>(data) + start : nullptr);
    }
    for (int64_t input : bumped_) tensors_[input].unsafeGetTensorImpl()->bump_version();
  }

  void execute(Warnings& warnings) {
    struct WithoutGil {
      PyThreadState* state = PyEval_SaveThread();
      ~WithoutGil() noexcept(false) { PyEval_RestoreThread(state); }
    } without_gil;
    c10::WarningUtils::WarningHandlerGuard handler(&warnings);
    c10::InferenceMode no_autograd;
    c10::impl::ExcludeDispatchKeyGuard kernels_only(
        c10::autocast_dispatch_keyset | c10::DispatchKeySet(c10::DispatchKey::ADInplaceOrView));
    const c10::DataPtr arena = c10::GetCPUAllocator()->allocate(arena_);
    if (arena.get() != last_arena_) {
      last_arena_ = static_cast<char*>(arena.get());
      for (auto [buffer, offset] : placed_) buffers_[buffer].point_at(last_arena_ + offset);
    }
    size_t index = 0;
    try {
      for (; index < steps_.size(); index++) call(steps_[index]);
    } catch (...) {
      failed_step = index;
      throw;
    }
  }

  void call(const Step& step) {
    for (int64_t index : step.allocated) buffers_[index].own(allocate(buffers_[index].window.nbytes()));
    stack_.assign(step.arguments.begin(), step.arguments.end());
    step.op.callBoxed(stack_);
    size_t position = 0;
    if (!step.adopted.empty()) {
      for (const c10::IValue& result : stack_) {
        if (!result.isList()) adopt(step, position++, result);
        else for (const c10::IValue& item : result.toListRef()) adopt(step, position++, item);
      }
    }
    stack_.clear();
    for (int64_t index : step.freed) buffers_[index].owner = {};
  }

  void adopt(const Step& step, size_t position, const c10::IValue& result) {
    const View& view = step.adopted.at(position);
    if (view.buffer < 0) return;
    Buffer& buffer = buffers_[view.buffer];
    if (!result.isTensor() || !view.describes(result.toTensor()) ||
        result.toTensor().dtype() != buffer.dtype) {
      diverged = true;
      TORCH_CHECK(false, "dy2st recorded another result layout for ", step.op.schema().name());
    }
    buffer.own(result.toTensor().storage());
  }

  PyObject* build_outputs() {
    c10::SmallVector<at::Tensor, 8> bases;
    for (const View& base : bases_) {
      bases.push_back(make_tensor(buffers_[base.buffer].owner, buffers_[base.buffer].dtype, base));
    }
    Ref result(PyTuple_New(outputs_.size()));
    for (size_t i = 0; i < outputs_.size(); i++) {
      const auto& [view, relation, input, input_offset] = outputs_[i];
      size_t base = 0;
      while (input < 0 && bases_[base].buffer != view.buffer) base++;
      at::Tensor tensor = input < 0 ? bases[base] : tensors_[input];
      const int64_t start = input < 0 ? 0 : tensor.storage_offset() - input_offset;
      if (relation != Output::kSame) tensor = tensor.as_strided(view.size, view.stride, start + view.offset);
      if (relation == Output::kDetached) tensor = tensor.detach();
      PyTuple_SET_ITEM(result.object, i, Ref(THPVariable_Wrap(tensor)).share());
    }
    return result.share();
  }

  size_t arena_, input_count_ = 0;
  std::vector<Buffer> buffers_;
  std::vector<int64_t> bound_, owned_, bumped_;
  std::vector<std::pair<int64_t, int64_t>> placed_;
  std::vector<at::Tensor> views_;
  std::vector<Step> steps_;
  std::vector<Slot> slots_;
  std::vector<View> bases_;
  std::vector<Output> outputs_;

  // The state of the one call in progress.
  std::atomic<bool> busy_ = false;
  char* last_arena_ = nullptr;
  std::vector<at::Tensor> tensors_;
  std::vector<c10::Storage> held_;
  std::vector<c10::IValue> stack_;
};

constexpr const char* kCapsule = "dy2st.Program";

Program* program_in(PyObject* capsule) {
  return static_cast<Program*>(PyCapsule_GetPointer(capsule, kCapsule));
}

PyObject* load(PyObject* const* args) {
  return PyCapsule_New(new Program(args[0]), kCapsule, [](PyObject* o) { delete program_in(o); });
}

PyObject* run(PyObject* const* args) {
  Program* program = program_in(args[0]);
  return program ? program->run(args[1], args[2]) : nullptr;
}

// The step that made this thread's last run fail, or -1, and whether its result was unexpected.
PyObject* last_failure(PyObject* const*) {
  const long long step = std::exchange(failed_step, -1);
  return Py_BuildValue("(LN)", step, PyBool_FromLong(std::exchange(diverged, false)));
}

PyMethodDef methods[] = {
    {"describe", (PyCFunction)(void*)exported<describe, 2>, METH_FASTCALL, nullptr},
    {"load", (PyCFunction)(void*)exported<load, 1>, METH_FASTCALL, nullptr},
    {"run", (PyCFunction)(void*)exported<run, 3>, METH_FASTCALL, nullptr},
    {"last_failure", (PyCFunction)(void*)exported<last_failure, 0>, METH_FASTCALL, nullptr},
    {},
};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "dy2st_runtime", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit_dy2st_runtime() { return PyModule_Create(&module); }
