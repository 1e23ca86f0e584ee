#include "captures.h"

#include <utility>

#include "driver.h"

namespace jaxtorch {
namespace {

void* AddressOf(const XLA_FFI_CallFrame& frame, int64_t position) {
  const int64_t result = position - frame.args.size;
  void* buffer = result < 0 ? frame.args.args[position] : frame.rets.rets[result];
  return static_cast<XLA_FFI_Buffer*>(buffer)->data;
}

// The kernels that copy use accesses of this width.
constexpr uintptr_t kAlignment = 16;

bool Fits(const Capture& capture, const XLA_FFI_CallFrame& frame) {
  if (int64_t(capture.addresses.size()) != frame.args.size + frame.rets.size) return false;
  const bool has_kernels = !capture.before.launches.empty() || !capture.after.launches.empty();
  int64_t position = 0;
  for (const void* required : capture.addresses) {
    const void* address = AddressOf(frame, position++);
    if (required && required != address) return false;
    if (has_kernels && reinterpret_cast<uintptr_t>(address) % kAlignment) return false;
  }
  return true;
}

void* Resolved(Parameter parameter, const XLA_FFI_CallFrame& frame) {
  return parameter < 0 ? AddressOf(frame, -1 - parameter) : reinterpret_cast<void*>(parameter);
}

bool Enqueue(const KernelLaunch& launch, const XLA_FFI_CallFrame& frame, void* stream) {
  // The driver reads as many bytes of each value as the kernel declares: the low ones.
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  const size_t count = launch.parameters.size();
  std::vector<void*> values(count), pointers(count);
  for (size_t i = 0; i < count; ++i) {
    values[i] = Resolved(launch.parameters[i], frame);
    pointers[i] = &values[i];
  }
  return !cuda_driver.launch_kernel(launch.function, launch.blocks, 1, 1, launch.threads, 1, 1,
                                    launch.shared_bytes, stream, pointers.data(), nullptr);
}

bool Enqueue(const Copies& copies, const XLA_FFI_CallFrame& frame, void* stream) {
  for (const auto& [to, from, bytes] : copies.memcpys) {
    if (cuda_driver.copy(Resolved(to, frame), Resolved(from, frame), bytes, stream)) return false;
  }
  for (const KernelLaunch& launch : copies.launches) {
    if (!Enqueue(launch, frame, stream)) return false;
  }
  return true;
}

bool Launch(const Capture& capture, const XLA_FFI_CallFrame& frame) {
  return Enqueue(capture.before, frame, capture.stream) &&
         !cuda_driver.launch_graph(capture.graph, capture.stream) &&
         Enqueue(capture.after, frame, capture.stream);
}

}  // namespace

void Captures::Add(Capture capture) {
  const std::lock_guard lock(mutex_);
  captures_.push_back(std::move(capture));
  empty_ = false;
}

void Captures::Clear() {
  const std::lock_guard lock(mutex_);
  captures_.clear();
  empty_ = true;
}

Captures::Outcome Captures::Replay(const XLA_FFI_CallFrame& frame, int device, void* stream) const {
  const std::lock_guard lock(mutex_);
  for (const Capture& capture : captures_) {
    if (capture.device == device && capture.stream == stream && Fits(capture, frame)) {
      return Launch(capture, frame) ? Outcome::kLaunched : Outcome::kFailed;
    }
  }
  return Outcome::kNoneFits;
}

}  // namespace jaxtorch
