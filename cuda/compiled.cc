#include "python_scope.h"

#include <dlfcn.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "compiled.h"
#include "scopes.h"
#include "tensors.h"

namespace jaxtorch {
namespace {

using Status = int32_t;  // 0 is success.

// The generated code calls these in place of its allocator and its proxy executor.
// backends/inductor/cpp.py declares the same struct.
struct Hooks {
  Status (*allocate)(Hooks*, int64_t rank, const int64_t* shape, const int64_t* strides,
                     int32_t dtype, int32_t device_type, int32_t device, TensorHandle* tensor);
  Status (*call_out)(Hooks*, int64_t number, int64_t operand_count, const TensorHandle* operands,
                     int64_t result_count, TensorHandle* results);
};

}  // namespace

// The library's own functions, and those of libtorch's stable C shim, which it links.
struct Compiled::Library {
  struct Symbol {
    void* address;
    template <typename Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };

  explicit Library(const char* path) : handle(Open(path), dlclose) {}

  static void* Open(const char* path) {
    void* opened = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!opened) throw std::runtime_error(dlerror());
    return opened;
  }

  Symbol Find(const std::string& name) const {
    void* address = dlsym(handle.get(), name.c_str());
    // On macOS, Inductor does not link the library to libtorch, which the process has loaded.
    if (!address) address = dlsym(RTLD_DEFAULT, name.c_str());
    if (!address) throw std::runtime_error("this torch has no " + name);
    return {address};
  }

  int32_t Code(const std::string& name) const { return static_cast<int32_t (*)()>(Find(name))(); }

  const std::unique_ptr<void, int (*)(void*)> handle;
  Status (*create)(void** container, size_t models, const char* device,
                   const char* cubins) = Find("AOTInductorModelContainerCreateWithDevice");
  Status (*destroy)(void* container) = Find("AOTInductorModelContainerDelete");
  Status (*run)(void* container, TensorHandle* inputs, size_t, TensorHandle* outputs, size_t,
                void* stream, Hooks*) = Find("AOTInductorModelContainerRunSingleThreaded");
  bool (*in_clean_state)(bool (*body)(void*), void*) = Find("jaxtorch_prim_in_clean_state");
  Status (*from_blob)(void* data, int64_t rank, const int64_t* shape, const int64_t* strides,
                      int64_t offset, int32_t dtype, int32_t device_type, int32_t device,
                      TensorHandle*) = Find("aoti_torch_create_tensor_from_blob");
  Status (*empty)(int64_t rank, const int64_t* shape, const int64_t* strides, int32_t dtype,
                  int32_t device_type, int32_t device,
                  TensorHandle*) = Find("aoti_torch_empty_strided");
  Status (*share)(TensorHandle, TensorHandle*) = Find("aoti_torch_new_tensor_handle");
  Status (*release)(TensorHandle) = Find("aoti_torch_delete_tensor_object");
  Status (*copy)(TensorHandle to, TensorHandle from, int32_t async) = Find("aoti_torch_copy_");
  Status (*data)(TensorHandle, void**) = Find("aoti_torch_get_data_ptr");
  Status (*is_contiguous)(TensorHandle, bool*) = Find("aoti_torch_is_contiguous");
  Status (*storage_bytes)(TensorHandle, int64_t*) = Find("aoti_torch_get_storage_size");
  size_t (*element_bytes)(int32_t dtype) = Find("aoti_torch_dtype_element_size");
  int32_t cpu = Code("aoti_torch_device_type_cpu");
  int32_t cuda = Code("aoti_torch_device_type_cuda");
};

// What one thread needs to run the library. Its first run finds out which of the allocations, whose
// order is fixed, become results. Later runs hand out the results' own memory for those.
struct Compiled::Instance {
  Instance(const Library& library, int device) : library(library), device(device) {}
  ~Instance() {
    if (container) library.destroy(container);
  }

  const Library& library;
  const int device;
  void* container = nullptr;
  bool has_run = false;
  std::vector<int> result_of_allocation;  // or -1
};

struct Compiled::Call : Hooks {
  Call(const Compiled& compiled, Instance& instance, void* const* operands, void* const* results,
       const CallOut* callback)
      : Hooks{Allocate, Forward},
        compiled(compiled),
        library(*compiled.library_),
        instance(instance),
        operands(operands),
        results(results),
        callback(callback),
        inputs(compiled.operands_.size() + compiled.constants_.size()),
        outputs(compiled.results_.size() + compiled.has_checks_) {}

  ~Call() {
    // A result that is returned twice is one handle. The inputs that the library took are null.
    std::sort(outputs.begin(), outputs.end());
    outputs.erase(std::unique(outputs.begin(), outputs.end()), outputs.end());
    for (const auto* tensors : {&inputs, &outputs}) {
      for (TensorHandle tensor : *tensors) {
        if (tensor) library.release(tensor);
      }
    }
  }

  bool Run() {
    size_t count = 0;
    for (const Layout& layout : compiled.operands_) {
      if (Borrow(operands[count], layout, &inputs[count])) return false;
      ++count;
    }
    for (TensorHandle constant : compiled.constants_) {
      if (library.share(constant, &inputs[count++])) return false;
    }
    void* stream = nullptr;
    if (compiled.on_cuda_ && cuda_shim.get_current_stream(instance.device, &stream)) return false;
    if (library.run(instance.container, inputs.data(), inputs.size(), outputs.data(),
                    outputs.size(), stream, this)) {
      return false;
    }
    if (compiled.has_checks_ && !*static_cast<const bool*>(Data(outputs.back()))) return false;
    if (!instance.has_run) Learn();
    for (size_t i = 0; i < compiled.results_.size(); ++i) {
      if (!Store(i)) return false;
    }
    return true;
  }

  bool Store(size_t i) const {
    if (compiled.results_[i].bytes == 0) return true;
    if (Data(outputs[i]) == results[i]) return IsContiguous(outputs[i]);
    TensorHandle destination;
    if (Borrow(results[i], compiled.results_[i], &destination)) return false;
    const Status status = library.copy(destination, outputs[i], 0);
    library.release(destination);
    return status == 0;
  }

  // A kernel's own result may lie where an allocation was freed. Mistaking the two is harmless:
  // that allocation is dead before the result is copied over it.
  void Learn() {
    instance.result_of_allocation.assign(allocations.size(), -1);
    for (size_t i = 0; i < compiled.results_.size(); ++i) {
      const std::pair wanted(Data(outputs[i]), compiled.results_[i].bytes);
      const auto found = std::find(allocations.rbegin(), allocations.rend(), wanted);
      if (found != allocations.rend() && wanted.second && IsContiguous(outputs[i])) {
        instance.result_of_allocation[allocations.rend() - found - 1] = i;
      }
    }
    instance.has_run = true;
  }

  static Status Allocate(Hooks* hooks, int64_t rank, const int64_t* shape, const int64_t* strides,
                         int32_t dtype, int32_t device_type, int32_t device, TensorHandle* tensor) {
    Call& call = *static_cast<Call*>(hooks);
    const Library& library = call.library;
    if (call.instance.has_run) {
      const int result = call.instance.result_of_allocation.at(call.allocation_count++);
      if (result >= 0) {
        return library.from_blob(call.results[result], rank, shape, strides, 0, dtype, device_type,
                                 device, tensor);
      }
    }
    if (Status status = library.empty(rank, shape, strides, dtype, device_type, device, tensor)) {
      return status;
    }
    if (!call.instance.has_run) {
      int64_t bytes = 0;
      if (device_type == call.DeviceType()) library.storage_bytes(*tensor, &bytes);
      call.allocations.emplace_back(call.Data(*tensor), bytes);
    }
    return 0;
  }

  static Status Forward(Hooks* hooks, int64_t number, int64_t operand_count,
                        const TensorHandle* operands, int64_t result_count, TensorHandle* results) {
    const CallOut* callback = static_cast<Call*>(hooks)->callback;
    std::vector<TensorHandle> made(result_count);
    if (!callback || !(*callback)(number, {operands, operands + operand_count}, made)) return 1;
    std::copy(made.begin(), made.end(), results);
    return 0;
  }

  int32_t DeviceType() const { return compiled.on_cuda_ ? library.cuda : library.cpu; }

  Status Borrow(void* data, const Layout& layout, TensorHandle* tensor) const {
    return library.from_blob(data, layout.shape.size(), layout.shape.data(), layout.strides.data(),
                             0, layout.dtype, DeviceType(), instance.device, tensor);
  }

  void* Data(TensorHandle tensor) const {
    void* data = nullptr;
    library.data(tensor, &data);
    return data;
  }

  bool IsContiguous(TensorHandle tensor) const {
    bool answer = false;
    library.is_contiguous(tensor, &answer);
    return answer;
  }

  const Compiled& compiled;
  const Library& library;
  Instance& instance;
  void* const* const operands;
  void* const* const results;
  const CallOut* const callback;
  std::vector<TensorHandle> inputs, outputs;
  size_t allocation_count = 0;
  std::vector<std::pair<void*, int64_t>> allocations;  // Addresses and sizes, in the first run.
};

Compiled::Compiled(const char* path, bool on_cuda, const std::vector<Array>& operands,
                   const std::vector<Array>& results, std::vector<TensorHandle> constants,
                   bool has_checks)
    : library_(new Library(path)),
      on_cuda_(on_cuda),
      has_checks_(has_checks),
      constants_(std::move(constants)) {
  for (const Array& array : operands) operands_.push_back(LayoutOf(array));
  for (const Array& array : results) results_.push_back(LayoutOf(array));
}

Compiled::~Compiled() {
  for (TensorHandle constant : constants_) library_->release(constant);
}

TensorHandle Compiled::Share(TensorHandle tensor) const {
  TensorHandle shared;
  return library_->share(tensor, &shared) ? nullptr : shared;
}

Compiled::Layout Compiled::LayoutOf(const Array& array) const {
  const int32_t dtype = library_->Code("aoti_torch_dtype_" + array.dtype);
  Layout layout{dtype, array.shape, array.shape, int64_t(library_->element_bytes(dtype))};
  int64_t stride = 1;
  for (size_t axis = array.shape.size(); axis-- > 0;) {
    layout.strides[axis] = stride;
    stride *= std::max<int64_t>(array.shape[axis], 1);
    layout.bytes *= array.shape[axis];
  }
  return layout;
}

std::unique_ptr<Compiled::Instance> Compiled::Take(int device) const {
  {
    std::lock_guard lock(mutex_);
    for (auto& idle : idle_) {
      if (idle->device != device) continue;
      std::swap(idle, idle_.back());
      auto instance = std::move(idle_.back());
      idle_.pop_back();
      return instance;
    }
  }
  auto instance = std::make_unique<Instance>(*library_, device);
  const std::string name = on_cuda_ ? "cuda:" + std::to_string(device) : "cpu";
  if (library_->create(&instance->container, 1, name.c_str(), nullptr)) return nullptr;
  return instance;
}

bool Compiled::Run(void* const* operands, void* const* results, int device,
                   const CallOut* call_out) const {
  std::unique_ptr<Instance> instance;
  auto body = [&] {
    instance = Take(on_cuda_ ? device : -1);
    return instance && Call(*this, *instance, operands, results, call_out).Run();
  };
  const bool succeeded = library_->in_clean_state(
      [](void* erased) { return (*static_cast<decltype(body)*>(erased))(); }, &body);
  std::lock_guard lock(mutex_);
  if (instance) idle_.push_back(std::move(instance));
  return succeeded;
}

bool Compiled::Run(const XLA_FFI_CallFrame& frame, int device) const {
  // Exit waits for the call, or libtorch would be torn down under it.
  const CallScope call;
  const DenormalScope denormals;
  if (!call.entered() || !Takes(frame.args.size, frame.rets.size)) return false;
  std::vector<void*> addresses;
  addresses.reserve(operands_.size() + results_.size());
  for (size_t i = 0; i < operands_.size(); ++i) {
    addresses.push_back(static_cast<XLA_FFI_Buffer*>(frame.args.args[i])->data);
  }
  for (size_t i = 0; i < results_.size(); ++i) {
    const auto& buffer = *static_cast<XLA_FFI_Buffer*>(frame.rets.rets[i]);
    if (!on_cuda_) AdviseHugePages(buffer);
    addresses.push_back(buffer.data);
  }
  return Run(addresses.data(), addresses.data() + operands_.size(), device, nullptr);
}

}  // namespace jaxtorch
