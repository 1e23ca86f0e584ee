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

bool Fits(const Capture& capture, const XLA_FFI_CallFrame& frame) {
  if (int64_t(capture.arrays.size()) != frame.args.size + frame.rets.size) return false;
  int64_t position = 0;
  for (const CapturedArray& array : capture.arrays) {
    // An array that the graph does not touch has no address.
    const bool is_fixed = array.address && !array.bytes_in && !array.bytes_out;
    if (is_fixed && array.address != AddressOf(frame, position)) return false;
    ++position;
  }
  return true;
}

bool Launch(const Capture& capture, const XLA_FFI_CallFrame& frame) {
  const auto copy = [&](void* to, void* from, size_t bytes) {
    return !bytes || !cuda_driver.copy(to, from, bytes, capture.stream);
  };
  const std::vector<CapturedArray>& arrays = capture.arrays;
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (!copy(arrays[i].address, AddressOf(frame, i), arrays[i].bytes_in)) return false;
  }
  if (cuda_driver.launch_graph(capture.graph, capture.stream)) return false;
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (!copy(AddressOf(frame, i), arrays[i].address, arrays[i].bytes_out)) return false;
  }
  return true;
}

}  // namespace

void Captures::Add(Capture capture) {
  const std::lock_guard lock(mutex_);
  captures_.push_back(std::move(capture));
  empty_ = false;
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
