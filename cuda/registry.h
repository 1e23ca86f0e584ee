// Finds the Python callables behind the program key that a custom call carries.
#pragma once

#include "python_scope.h"

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "captures.h"
#include "compiled_object.h"
#include "workers.h"

namespace jaxtorch {

// The tuple of the last call, and the buffers that its tensors lay over.
struct LastOperands {
  PyObject* tuple = nullptr;
  int device = 0;
  std::vector<void*> addresses;
};

struct Target {
  std::string key;
  PyObject* runs;   // runs[device_index](*operands, *placed) -> sequence of tensors
  PyObject* write;  // write(results, {position: destination}), for what memcpy cannot do
  bool reuses_operands;
  std::vector<size_t> placed;  // the results that a run writes itself, in ascending order
  bool on_one_thread;
  bool needs_team;   // known to have an operator that torch shares among threads
  bool is_ordered;   // on CUDA, against torch's own streams
  PyObject* change;  // None, or a function that returns None while the weights are as traced
  mutable LastOperands last{};  // guarded by the GIL
  mutable CompiledSlot compiled{};
  mutable Captures captures{};
  mutable Pace pace{};
};

// A target stays registered for as long as anything holds a pin to it.
using Pin = std::shared_ptr<const Target>;

// Pins the target under `key`, registering these callables if there is none. Needs the GIL.
Pin Register(std::string_view key, PyObject* runs, PyObject* write, bool reuses_operands,
             std::vector<size_t> placed, bool on_one_thread, bool needs_team, bool is_ordered,
             PyObject* change);

// Null if there is no such target. Needs no GIL.
Pin Find(std::string_view key);

size_t TargetCount();

}  // namespace jaxtorch
