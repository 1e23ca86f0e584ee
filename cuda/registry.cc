#include "registry.h"

#include <map>
#include <mutex>
#include <utility>

namespace jaxtorch {
namespace {

// Nothing waits for the GIL, or runs Python, while it holds this mutex.
struct Registry {
  std::mutex mutex;
  std::map<std::string, std::weak_ptr<const Target>, std::less<>> targets;
};

// Never destroyed: XLA may free an executable after static destructors have run.
Registry& Global() {
  static auto* registry = new Registry;
  return *registry;
}

void Release(const Target* target) {
  {
    std::lock_guard lock(Global().mutex);
    auto found = Global().targets.find(target->key);
    // The key may have been registered again since the last pin went.
    if (found != Global().targets.end() && found->second.expired()) Global().targets.erase(found);
  }
  DecrefLater(target->runs);
  DecrefLater(target->write);
  DecrefLater(target->change);
  if (target->last.tuple) DecrefLater(target->last.tuple);
  delete target;
}

}  // namespace

Pin Register(std::string_view key, PyObject* runs, PyObject* write, bool reuses_operands,
             std::vector<size_t> placed, bool on_one_thread, bool needs_team, bool is_ordered,
             PyObject* change) {
  std::lock_guard lock(Global().mutex);
  std::weak_ptr<const Target>& slot = Global().targets[std::string(key)];
  Pin pin = slot.lock();
  if (!pin) {
    auto* target = new Target{std::string(key), NewRef(runs),      NewRef(write),
                              reuses_operands,  std::move(placed), on_one_thread,
                              needs_team,       is_ordered,        NewRef(change)};
    slot = pin = Pin(target, Release);
  }
  return pin;
}

Pin Find(std::string_view key) {
  std::lock_guard lock(Global().mutex);
  auto found = Global().targets.find(key);
  return found == Global().targets.end() ? nullptr : found->second.lock();
}

size_t TargetCount() {
  std::lock_guard lock(Global().mutex);
  return Global().targets.size();
}

}  // namespace jaxtorch
