#include "workers.h"

#include <pthread.h>

#include <condition_variable>
#include <mutex>
#include <vector>

#include "system.h"

namespace jaxtorch {
namespace {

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
      started_.wait(lock, [this] { return work_; });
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
