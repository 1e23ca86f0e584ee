#include "pool.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <unordered_map>

#include "imports.h"

namespace jaxtorch {
namespace {

// malloc does well with smaller blocks.
constexpr size_t kSmallest = 64 << 10;
constexpr size_t kAlignment = 4 << 10;
constexpr size_t kHugePage = 2 << 20;
// The pool's first bytes stay mapped between calls. glibc keeps up to as much for each thread.
constexpr size_t kKept = 64 << 20;

uintptr_t RoundUp(uintptr_t number, size_t step) { return (number + step - 1) / step * step; }

// One range of addresses, whose pages cost nothing until they are used.
class Pool {
 public:
  Pool(uintptr_t start, size_t size) : start_(start), size_(size), holes_{{start, start + size}} {}

  bool Holds(void* block) const { return reinterpret_cast<uintptr_t>(block) - start_ < size_; }

  // Takes the lowest hole that fits, so that the same pages serve again. Null if there is none.
  void* Take(size_t bytes) {
    if (bytes > size_) return nullptr;
    bytes = RoundUp(bytes, kAlignment);
    const std::lock_guard lock(mutex);
    const auto hole = std::find_if(holes_.begin(), holes_.end(), [&](const auto& hole) {
      return hole.second - hole.first >= bytes;
    });
    if (hole == holes_.end() || !OpenUpTo(hole->first + bytes)) return nullptr;
    const uintptr_t block = hole->first;
    ends_[block] = block + bytes;
    auto rest = holes_.extract(hole);
    rest.key() += bytes;
    if (rest.key() < rest.mapped()) holes_.insert(std::move(rest));
    return reinterpret_cast<void*>(block);
  }

  void Give(void* block) {
    const std::lock_guard lock(mutex);
    const auto [start, end] = *ends_.find(reinterpret_cast<uintptr_t>(block));
    ends_.erase(start);
    auto hole = holes_.emplace(start, end).first;
    if (const auto next = holes_.find(end); next != holes_.end()) {
      hole->second = next->second;
      holes_.erase(next);
    }
    if (hole != holes_.begin() && std::prev(hole)->second == start) {
      std::prev(hole)->second = hole->second;
      holes_.erase(hole);
    }
    has_excess_ |= end > start_ + kKept;
    TrimIfIdle();
  }

  void Enter() {
    const std::lock_guard lock(mutex);
    ++calls_;
  }

  void Leave() {
    const std::lock_guard lock(mutex);
    --calls_;
    TrimIfIdle();
  }

  size_t Trim() {
    const std::lock_guard lock(mutex);
    TrimFrom(start_);
    size_t used = 0;
    for (const auto& [start, end] : ends_) used += end - start;
    return used;
  }

  // A forked child has only the thread that forked.
  void KeepCalls(int count) { calls_ = count; }

  std::mutex mutex;

 private:
  bool OpenUpTo(uintptr_t end) {
    const size_t wanted = RoundUp(end - start_, kHugePage);
    if (wanted <= open_) return true;
    void* closed = reinterpret_cast<void*>(start_ + open_);
    if (mprotect(closed, wanted - open_, PROT_READ | PROT_WRITE) != 0) return false;
    open_ = wanted;
    return true;
  }

  void TrimIfIdle() {
    if (has_excess_ && calls_ == 0) TrimFrom(start_ + kKept);
  }

  void TrimFrom(uintptr_t lowest) {
    for (const auto& [start, end] : holes_) {
      const uintptr_t first = RoundUp(std::max(start, lowest), kHugePage);
      const uintptr_t last = std::min(end, start_ + open_) / kHugePage * kHugePage;
      if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_DONTNEED);
    }
    has_excess_ = false;
  }

  const uintptr_t start_;
  const size_t size_;
  // The end of each hole and of each block in use, by its start.
  std::map<uintptr_t, uintptr_t> holes_;
  std::unordered_map<uintptr_t, uintptr_t> ends_;
  // How many bytes, from the start, may be read and written.
  size_t open_ = 0;
  int calls_ = 0;
  // Whether a block past the kept bytes was freed since the last trim.
  bool has_excess_ = false;
};

// Never destroyed, since tensors are freed until the process ends.
std::atomic<Pool*> pool{nullptr};
void* (*torch_allocate)(size_t) = nullptr;
void (*torch_release)(void*) = nullptr;
thread_local bool is_in_call = false;

void* Allocate(size_t bytes) {
  void* block = bytes >= kSmallest && is_in_call ? pool.load()->Take(bytes) : nullptr;
  return block ? block : torch_allocate(bytes);
}

void Release(void* block) {
  Pool& ours = *pool;
  ours.Holds(block) ? ours.Give(block) : torch_release(block);
}

// Reserves addresses for as much memory as the machine has. Null if it cannot.
Pool* NewPool() {
  // Under `ulimit -v`, unused addresses would count against the program.
  if (rlimit limit; getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur != RLIM_INFINITY) {
    return nullptr;
  }
  const size_t size = RoundUp(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE), kHugePage);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* range = mmap(nullptr, size + kHugePage, PROT_NONE, flags, -1, 0);
  if (range == MAP_FAILED) return nullptr;
  madvise(range, size + kHugePage, MADV_HUGEPAGE);
  return new Pool(RoundUp(reinterpret_cast<uintptr_t>(range), kHugePage), size);
}

void UnlockInChild() {
  pool.load()->KeepCalls(is_in_call);
  pool.load()->mutex.unlock();
}

}  // namespace

bool UsePool(const char* library, const char* allocate, const char* release) {
  static const bool is_used = [&] {
    const Import allocating(library, allocate), releasing(library, release);
    if (!allocating.original() || !releasing.original()) return false;
    torch_allocate = reinterpret_cast<decltype(torch_allocate)>(allocating.original());
    torch_release = reinterpret_cast<decltype(torch_release)>(releasing.original());
    if (!(pool = NewPool())) return false;
    pthread_atfork([] { pool.load()->mutex.lock(); }, [] { pool.load()->mutex.unlock(); },
                   UnlockInChild);
    // In this order, so that torch's own function is never given one of our blocks.
    return releasing.Redirect(reinterpret_cast<void*>(Release)) &&
           allocating.Redirect(reinterpret_cast<void*>(Allocate));
  }();
  return is_used;
}

PoolScope::PoolScope() : is_outermost_(pool && !is_in_call) {
  if (!is_outermost_) return;
  is_in_call = true;
  pool.load()->Enter();
}

PoolScope::~PoolScope() {
  if (!is_outermost_) return;
  is_in_call = false;
  pool.load()->Leave();
}

size_t TrimPool() { return pool ? pool.load()->Trim() : 0; }

}  // namespace jaxtorch
