// Keeps long CPU calls on as few threads as possible.
//
// XLA runs a call on whichever thread of its pool is free. For each thread that it meets, torch
// starts another OpenMP team, and malloc another arena whose pages have to be faulted in.
#pragma once

#include "python_scope.h"

#include <atomic>
#include <chrono>
#include <functional>

namespace jaxtorch {

// While set, every call stays on XLA's thread, where a profile shows it.
inline std::atomic<bool> workers_paused{false};

// Runs `work` on the most recently used idle worker, or on a new one, and waits for it.
// It must not throw.
void RunOnWorker(const std::function<void()>& work);

// Runs `work` where its team does least harm. One that it left on a thread of XLA's would stay
// for good. A thread of Python's may hold the GIL, and has its own team already.
template <typename Work>
void RunWithTeam(const Work& work) {
  workers_paused || IsPythonThread() ? work() : RunOnWorker(work);
}

// For a program of unknown size, learns whether its calls are worth two thread switches.
class Pace {
 public:
  template <typename Work>
  void Run(const Work& work) {
    // Threads may lose each other's counts, which only shifts the calls that are timed.
    const unsigned count = calls_.load(std::memory_order_relaxed);
    calls_.store(count + 1, std::memory_order_relaxed);
    const bool is_long = is_long_.load(std::memory_order_relaxed);
    if (!is_long && count % kTimedEvery) return work();
    const auto timed = [&] {
      const auto start = std::chrono::steady_clock::now();
      work();
      is_long_.store(std::chrono::steady_clock::now() - start > kLong, std::memory_order_relaxed);
    };
    is_long ? RunWithTeam(timed) : timed();
  }

 private:
  static constexpr std::chrono::milliseconds kLong{2};
  // Reading the clock would show in the shortest calls.
  static constexpr unsigned kTimedEvery = 64;
  std::atomic<unsigned> calls_{0};
  // The first call builds the program's code, which takes long anyway.
  std::atomic<bool> is_long_{true};
};

}  // namespace jaxtorch
