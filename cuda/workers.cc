#include "workers.h"

#include <pthread.h>

#include <condition_variable>
#include <mutex>
#include <vector>

#include "system.h"
#include "threads.h"

namespace jaxtorch {
namespace {

// After this long, a worker ends its team. A second team makes every team sleep between operators,
// which would slow the torch code on other threads.
constexpr std::chrono::milliseconds kIdle{100};
constexpr int kSoftly = 1;

class Worker {
 public:
  // Null if the process may have no more threads.
  static Worker* Start() {
    auto* worker = new Worker;
    const auto serve = [](void* self) -> void* { static_cast<Worker*>(self)->Serve(); };
    if (StartThread(serve, worker)) return worker;
    delete worker;
    return nullptr;
  }

  void Run(const std::function<void()>& work) {
    std::unique_lock lock(mutex_);
    work_ = &work;
    lock.unlock();
    started_.notify_one();
    lock.lock();
    finished_.wait(lock, [this] { return !work_; });
  }

 private:
  [[noreturn]] void Serve() {
    NameThisThread("jaxtorch_prim");
    while (true) {
      std::unique_lock lock(mutex_);
      const auto has_work = [this] { return work_ != nullptr; };
      if (!started_.wait_for(lock, kIdle, has_work) && thread_controls.pause_openmp) {
        thread_controls.pause_openmp(kSoftly);
      }
      started_.wait(lock, has_work);
      (*work_)();
      work_ = nullptr;
      lock.unlock();
      finished_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable started_, finished_;
  const std::function<void()>* work_ = nullptr;
};

struct Pool {
  std::mutex mutex;
  std::vector<Worker*> idle;
};

// Never destroyed, like its workers. A forked child has none of their threads.
Pool* pool = new Pool;
[[maybe_unused]] const int kForkHook = pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });

Worker* TakeWorker() {
  std::lock_guard lock(pool->mutex);
  if (pool->idle.empty()) return Worker::Start();
  Worker* worker = pool->idle.back();
  pool->idle.pop_back();
  return worker;
}

}  // namespace

void RunOnWorker(const std::function<void()>& work) {
  Worker* worker = TakeWorker();
  if (!worker) return work();
  worker->Run(work);
  std::lock_guard lock(pool->mutex);
  pool->idle.push_back(worker);
}

}  // namespace jaxtorch
