// A program: read once from Python and placed, then run without the GIL, or captured with it.
//
// Each buffer is a storage that owns nothing, and each view a tensor made once on it. A call only
// points the storages at memory: the caller's inputs, the arena, or what a kernel returned.

#pragma once

#include "placement.h"

#include <c10/core/InferenceMode.h>
#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <tuple>

namespace dy2st {

struct Warnings : c10::WarningHandler {
  std::vector<std::string> messages;
  void process(const c10::Warning& warning) override { messages.push_back(warning.msg()); }
};

using Steps = const c10::function_ref<void()>;

void without_gil(Steps& steps) {
  Warnings warnings;
  {
    struct Released {
      PyThreadState* state = PyEval_SaveThread();
      ~Released() noexcept(false) { PyEval_RestoreThread(state); }
    } released;
    c10::WarningUtils::WarningHandlerGuard handler(&warnings);
    steps();
  }
  for (const auto& message : warnings.messages) {
    if (PyErr_WarnEx(PyExc_UserWarning, message.c_str(), 1) < 0) throw PythonError{};
  }
}

thread_local int64_t failed_step = -1;
thread_local bool diverged = false;

class Program {
 public:
  explicit Program(PyObject* program) {
    c10::InferenceMode no_autograd_keys;
    Ref plan = field(program, "plan"), known(PyDict_New());
    read_buffers(program, plan);
    Ref steps = field(program, "steps");
    for (auto* step : items(steps)) read_step(step, known);
    read_outputs(plan);
    views_.clear();
  }

  // Takes the bytes of each buffer, and returns those of the arena.
  size_t place(c10::IntArrayRef nbytes) {
    TORCH_CHECK(!busy_, "a program cannot be placed while it runs");
    TORCH_CHECK_VALUE(nbytes.size() == buffers_.size(), "wrong number of buffers");
    for (size_t i = 0; i < nbytes.size(); i++) buffers_[i].window.set_nbytes(nbytes[i]);
    placement_ = Placement(buffers_, steps_);
    last_arena_ = nullptr;
    return placement_.nbytes;
  }

  PyObject* run(PyObject* inputs, PyObject* numbers) { return run(inputs, numbers, without_gil); }

  // `around` gets a function that runs the steps. Returns None, having done nothing, if the program
  // is in use or cannot take these numbers, and False if it cannot take inputs that overlap so.
  PyObject* run(PyObject* inputs, PyObject* numbers, c10::function_ref<void(Steps&)> around) {
    if (busy_.exchange(true)) Py_RETURN_NONE;
    struct Release {
      Program& program;
      ~Release() {
        for (int64_t buffer : program.adopted_) program.buffers_[buffer].owner = {};
        for (int64_t buffer : program.placement_.allocated) program.buffers_[buffer].owner = {};
        program.stack_.clear();
        for (PyObject* tensor : program.tensors_) Py_DECREF(tensor);
        program.tensors_.clear();
        program.held_.clear();
        program.busy_ = false;
      }
    } release{*this};
    if (!set_numbers(numbers)) Py_RETURN_NONE;
    collect(inputs);
    TORCH_CHECK_VALUE(tensors_.size() == input_count_, "wrong number of input tensors");
    bind_inputs();
    if (needs_disjoint_inputs_ && writes_to_shared_memory()) Py_RETURN_FALSE;
    const auto steps = [this] {
      execute();
      for (int64_t input : bumped_) unpack(tensors_[input]).unsafeGetTensorImpl()->bump_version();
    };
    around(steps);
    return build_outputs();
  }

 private:
  void read_buffers(PyObject* program, PyObject* plan) {
    Ref buffers = field(program, "buffers"), constants = field(program, "constants");
    for (auto* buffer : items(buffers)) {
      const int64_t index = buffers_.size(), input = optional_index(field(buffer, "input"));
      Ref dtype = field(buffer, "dtype"), device = field(buffer, "device");
      c10::Storage window(c10::Storage::use_byte_size_t(), 0,
                          c10::DataPtr(nullptr, ((THPDevice*)device.object)->device));
      buffers_.push_back({window, {}, c10::scalarTypeToTypeMeta(((THPDtype*)dtype.object)->scalar_type),
                          input, View(field(buffer, "root")).offset});
      Ref key(PyLong_FromLongLong(index));
      if (auto* constant = PyDict_GetItem(constants, key)) {
        buffers_.back().owner = unpack(constant).storage();
        buffers_.back().point_at(unpack(constant).const_data_ptr());
      } else if (input >= 0) {
        bound_.push_back(index);
      }
    }
    for (int64_t buffer : integers(field(program, "written"))) {
      buffers_.at(buffer).written = true;
      needs_disjoint_inputs_ = integer(field(plan, "is_reordered"));
    }
    bumped_ = integers(field(plan, "bumped"));
    input_count_ = items(field(plan, "inputs")).size();
  }

  void read_step(PyObject* step, PyObject* known) {
    Step result;
    result.born = integers(field(step, "born"));
    result.dead = integers(field(step, "dead"));
    Ref call = field(step, "call");
    if (PyObject_HasAttrString(call, "overload")) read_boxed(call, result, known);
    else read_direct(call, result);
    if (result.direct && result.direct->move) read_boxed(field(call, "original"), result, known);
    steps_.push_back(std::move(result));
  }

  void read_direct(PyObject* call, Step& result) {
    Direct& direct = result.direct.emplace(call);
    pointers_.resize(std::max(pointers_.size(), direct.buffers.size()));
    if (!direct.loop) return;
    Ref numbers = field(call, "numbers");
    for (auto* value : items(numbers)) {
      const bool varies = PyObject_HasAttrString(value, "slot");
      if (varies) {
        const size_t slot = integer(field(value, "slot"));
        slots_.push_back({steps_.size(), direct.numbers.size(), slot, Slot::kDouble});
      }
      direct.numbers.push_back(varies ? 0 : number(value).toDouble());
    }
  }

  void read_boxed(PyObject* call, Step& result, PyObject* known) {
    const auto& op = result.op.emplace(c10::Dispatcher::singleton().findSchemaOrThrow(
        text(field(call, "name")).c_str(), text(field(call, "overload")).c_str()));
    Ref given = field(call, "arguments"), adopted = field(call, "adopted");
    result.grad_mode = integer(field(call, "grad_mode"));
    for (const auto& argument : op.schema().arguments()) {
      PyObject* value = PyDict_GetItemString(given, argument.name().c_str());
      if (*argument.type() == *c10::ListType::ofOptionalTensors()) {
        result.index_lists.push_back(result.arguments.size());
      }
      if (!value) {
        TORCH_CHECK_TYPE(argument.default_value(), "no value for ", argument.name());
        result.arguments.push_back(*argument.default_value());
      } else if (PyObject_HasAttrString(value, "slot")) {
        const bool as_tensor = argument.type()->kind() == c10::TypeKind::TensorType;
        const size_t slot = integer(field(value, "slot"));
        slots_.push_back({steps_.size(), result.arguments.size(), slot,
                          as_tensor ? Slot::kTensor : Slot::kScalar});
        result.arguments.emplace_back();
      } else {
        result.arguments.push_back(convert(value, argument.type(), known));
      }
    }
    for (auto* view : items(adopted)) {
      result.adopted.push_back(view == Py_None ? View() : View(view));
      if (view != Py_None) adopted_.push_back(result.adopted.back().buffer);
    }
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
    Buffer& buffer = buffers_.at(view.buffer);
    buffer.boxed = true;
    return views_.emplace_back(make_tensor(buffer.window, buffer.dtype, view));
  }

  void read_outputs(PyObject* plan) {
    Ref bases(PyDict_Values(field(plan, "bases")));
    Ref outputs = field(plan, "outputs"), inputs = field(plan, "inputs");
    std::vector<size_t> positions(buffers_.size());
    for (auto* base : items(bases)) {
      const int64_t buffer = bases_.emplace_back(base).buffer;
      positions.at(buffer) = bases_.size() - 1;
      buffers_[buffer].returned = true;
    }
    for (auto* output : items(outputs)) {
      const int64_t input = optional_index(field(output, "input"));
      outputs_.push_back({View(field(output, "view")), integer(field(output, "is_view")) != 0,
                          input, input < 0 ? 0 : View(items(inputs)[input]).offset});
      outputs_.back().base = positions.at(outputs_.back().view.buffer);
    }
  }

  bool set_numbers(PyObject* numbers) {
    for (const Slot& slot : slots_) {
      PyObject* given = items(numbers).at(slot.slot);
      if (is_tensor(given)) {
        steps_[slot.step].arguments[slot.argument] = unpack(given);
        continue;
      }
      int overflow = 0;
      if (PyLong_Check(given)) PyLong_AsLongLongAndOverflow(given, &overflow);
      if (overflow) return false;
      if (slot.kind == Slot::kDouble) {
        // Torch rejects a number that overflows a float, and a double cannot hold every int.
        const double value = number(given).toDouble();
        const double limit = PyFloat_Check(given) ? std::numeric_limits<float>::max() : 0x1p53 - 1;
        if (std::isfinite(value) && std::abs(value) > limit) return false;
        steps_[slot.step].direct->numbers[slot.argument] = value;
        continue;
      }
      c10::IValue& argument = steps_[slot.step].arguments[slot.argument];
      if (slot.kind == Slot::kScalar) argument = number(given);
      else if (argument.isNone()) argument = wrapped_number(number(given));
      else store(argument.toTensor(), number(given));
    }
    return true;
  }

  void collect(PyObject* values) {
    for (auto* value : items(values)) {
      if (is_tensor(value)) tensors_.push_back(Py_NewRef(value));
      else if (is_sequence(value)) collect(value);
    }
  }

  void bind_inputs() {
    for (int64_t index : bound_) {
      Buffer& buffer = buffers_[index];
      const at::Tensor& tensor = unpack(tensors_[buffer.input]);
      // Another thread may assign to `.data` while the GIL is released.
      const c10::Storage& storage = held_.emplace_back(tensor.storage());
      const void* data = buffer.written ? storage.mutable_data() : storage.data();
      const int64_t start = (tensor.storage_offset() - buffer.lead) * buffer.dtype.itemsize();
      buffer.point_at(data ? static_cast<const char*>(data) + start : nullptr);
    }
  }

  // Two storages can lie on the same memory only if one has borrowed it, and so cannot be resized.
  bool writes_to_shared_memory() const {
    if (std::all_of(held_.begin(), held_.end(), [](auto& s) { return s.resizable(); })) return false;
    std::vector<std::tuple<const char*, size_t, bool>> spans;
    for (int64_t index : bound_) {
      const Buffer& buffer = buffers_[index];
      if (size_t n = buffer.window.nbytes()) spans.emplace_back(buffer.data, n, buffer.written);
    }
    std::sort(spans.begin(), spans.end());
    const char *end = nullptr, *written_end = nullptr;
    for (auto [start, nbytes, written] : spans) {
      if (start < (written ? end : written_end)) return true;
      end = std::max(end, start + nbytes);
      if (written) written_end = std::max(written_end, start + nbytes);
    }
    return false;
  }

  void execute() {
    c10::InferenceMode no_autograd;
    c10::impl::ExcludeDispatchKeyGuard kernels_only(
        c10::autocast_dispatch_keyset | c10::DispatchKeySet(c10::DispatchKey::ADInplaceOrView));
    c10::DataPtr arena;
    if (placement_.device) arena = allocate(placement_.nbytes, *placement_.device);
    if (arena.get() != last_arena_) {
      last_arena_ = static_cast<char*>(arena.get());
      for (auto [buffer, offset] : placement_.offsets) buffers_[buffer].point_at(last_arena_ + offset);
    }
    size_t index = 0;
    try {
      for (; index < steps_.size(); index++) call(steps_[index], placement_.changes[index]);
    } catch (...) {
      failed_step = index;
      throw;
    }
  }

  void call(const Step& step, const Placement::Changes& changes) {
    for (int64_t index : changes.allocated) {
      Buffer& buffer = buffers_[index];
      buffer.own(new_storage(buffer.window.nbytes(), buffer.window.device()));
    }
    if (!step.direct || !call_direct(*step.direct)) {
      call_boxed(step);  // after a failed move, this raises torch's own error
      TORCH_CHECK_INDEX(!step.direct, "index out of range in ", step.op->schema().name());
    }
    for (int64_t index : changes.freed) buffers_[index].owner = {};
  }

  bool call_direct(const Direct& direct) {
    for (size_t k = 0; k < direct.buffers.size(); k++) {
      pointers_[k] = buffers_[direct.buffers[k]].data + direct.offsets[k];
    }
    return direct.run(pointers_.data());
  }

  void call_boxed(const Step& step) {
    std::optional<c10::AutoGradMode> grad_mode;
    if (step.grad_mode) grad_mode.emplace(true);
    stack_.assign(step.arguments.begin(), step.arguments.end());
    for (size_t at : step.index_lists) stack_[at] = stack_[at].toList().copy();
    step.op->callBoxed(stack_);
    size_t position = 0;
    if (!step.adopted.empty()) {
      for (const c10::IValue& result : stack_) {
        if (!result.isList()) adopt(step, position++, result);
        else for (const c10::IValue& item : result.toListRef()) adopt(step, position++, item);
      }
    }
    stack_.clear();
  }

  void adopt(const Step& step, size_t position, const c10::IValue& result) {
    const View& view = step.adopted.at(position);
    if (view.buffer < 0) return;
    Buffer& buffer = buffers_[view.buffer];
    if (!result.isTensor() || !view.describes(result.toTensor()) ||
        result.toTensor().dtype() != buffer.dtype) {
      diverged = true;
      TORCH_CHECK(false, "dy2st recorded another result layout for ", step.op->schema().name());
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
      const auto& [view, is_view, input, input_offset, base] = outputs_[i];
      at::Tensor tensor = input < 0 ? bases[base] : unpack(tensors_[input]);
      const int64_t start = input < 0 ? 0 : tensor.storage_offset() - input_offset;
      if (is_view) tensor = tensor.as_strided(view.size, view.stride, start + view.offset);
      PyTuple_SET_ITEM(result.object, i, Ref(THPVariable_Wrap(tensor)).share());
    }
    return result.share();
  }

  size_t input_count_ = 0;
  bool needs_disjoint_inputs_ = false;
  std::vector<Buffer> buffers_;
  std::vector<int64_t> bound_, adopted_, bumped_;
  std::vector<at::Tensor> views_;
  std::vector<Step> steps_;
  std::vector<Slot> slots_;
  std::vector<View> bases_;
  std::vector<Output> outputs_;
  Placement placement_;

  // The state of the one call in progress.
  std::atomic<bool> busy_ = false;
  char* last_arena_ = nullptr;
  std::vector<PyObject*> tensors_;  // copying an at::Tensor would call back into Python
  std::vector<c10::Storage> held_;
  std::vector<c10::IValue> stack_;
  std::vector<char*> pointers_;
};

}  // namespace dy2st
