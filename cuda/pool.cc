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
#include <utility>
#include <vector>

#include "imports.h"
#include "system.h"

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
    const std::lock_guard guard(mutex_);
    const auto hole = std::find_if(holes_.begin(), holes_.end(),
                                   [&](Range hole) { return hole.second - hole.first >= bytes; });
    if (hole == holes_.end() || !OpenUpTo(hole->first + bytes)) return nullptr;
    const uintptr_t block = hole->first;
    ends_[block] = block + bytes;
    auto rest = holes_.extract(hole);
    rest.key() += bytes;
    if (rest.key() < rest.mapped()) holes_.insert(std::move(rest));
    peak_ = std::max(peak_, used_ += bytes);
    // A tensor that keeps growing leaves holes that it never fits again.
    if (Mark({block, block + bytes}, true) && mapped_ > peak_ + kKept) UnmapHoles(kKept);
    return reinterpret_cast<void*>(block);
  }

  // Returns whether the block reached past the kept bytes. Those pages go at once, or at `Trim`.
  bool Give(void* block, bool at_once) {
    const std::lock_guard guard(mutex_);
    const auto [start, end] = *ends_.find(reinterpret_cast<uintptr_t>(block));
    ends_.erase(start);
    used_ -= end - start;
    auto hole = holes_.emplace(start, end).first;
    if (const auto next = holes_.find(end); next != holes_.end()) {
      hole->second = next->second;
      holes_.erase(next);
    }
    if (hole != holes_.begin() && std::prev(hole)->second == start) {
      std::prev(hole)->second = hole->second;
      hole = std::prev(holes_.erase(hole));
    }
    const bool is_excess = end > start_ + kKept;
    if (is_excess && at_once) Unmap(*hole, kKept);
    return is_excess;
  }

  void Trim(size_t kept) {
    const std::lock_guard guard(mutex_);
    UnmapHoles(kept);
    peak_ = used_;
  }

  size_t BytesInUse() {
    const std::lock_guard guard(mutex_);
    return used_;
  }

  // So that a forked child never gets a pool that another thread was changing.
  void BeforeFork() { mutex_.lock(); }
  void AfterFork() { mutex_.unlock(); }

 private:
  using Range = std::pair<uintptr_t, uintptr_t>;

  bool OpenUpTo(uintptr_t end) {
    const size_t open = is_mapped_.size() * kHugePage, wanted = RoundUp(end - start_, kHugePage);
    if (wanted <= open) return true;
    void* closed = reinterpret_cast<void*>(start_ + open);
    if (mprotect(closed, wanted - open, PROT_READ | PROT_WRITE) != 0) return false;
    is_mapped_.resize(wanted / kHugePage);
    return true;
  }

  // Notes whether the pages that this range touches are mapped. Returns whether that is news.
  bool Mark(Range range, bool is_mapped) {
    const size_t before = mapped_;
    for (size_t i = (range.first - start_) / kHugePage; start_ + i * kHugePage < range.second;
         ++i) {
      mapped_ += (is_mapped - is_mapped_[i]) * kHugePage;
      is_mapped_[i] = is_mapped;
    }
    return mapped_ != before;
  }

  // Returns the hole's whole huge pages to the system, but for the pool's first `kept` bytes.
  void Unmap(Range hole, size_t kept) {
    const uintptr_t open_end = start_ + is_mapped_.size() * kHugePage;
    const uintptr_t first = RoundUp(std::max(hole.first, start_ + kept), kHugePage);
    const uintptr_t last = std::min(hole.second, open_end) / kHugePage * kHugePage;
    if (first < last && Mark({first, last}, false)) {
      madvise(reinterpret_cast<void*>(first), last - first, MADV_DONTNEED);
    }
  }

  void UnmapHoles(size_t kept) {
    for (const Range hole : holes_) Unmap(hole, kept);
  }

  const uintptr_t start_;
  const size_t size_;
  std::mutex mutex_;
  // The end of each hole and of each block in use, by its start.
  std::map<uintptr_t, uintptr_t> holes_;
  std::unordered_map<uintptr_t, uintptr_t> ends_;
  // One entry for each huge page that may be read and written.
  std::vector<bool> is_mapped_;
  // Bytes: of mapped pages, of blocks, and the most of blocks since the last `Trim`.
  size_t mapped_ = 0, used_ = 0, peak_ = 0;
};

// Never destroyed, since tensors are freed until the process ends.
std::atomic<Pool*> pool{nullptr};
void* (*torch_allocate)(size_t) = nullptr;
void (*torch_release)(void*) = nullptr;
thread_local bool is_in_call = false;
// Whether this thread's call has freed a block past the kept bytes.
thread_local bool must_trim = false;

void* Allocate(size_t bytes) {
  void* block = bytes >= kSmallest && is_in_call ? pool.load()->Take(bytes) : nullptr;
  return block ? block : torch_allocate(bytes);
}

void Release(void* block) {
  Pool& ours = *pool;
  if (!ours.Holds(block)) return torch_release(block);
  const bool is_excess = ours.Give(block, !is_in_call);
  must_trim |= is_excess && is_in_call;
}

// Reserves addresses for as much memory as the machine has. Null if it cannot.
Pool* NewPool() {
  // Under `ulimit -v` or `-d`, addresses that are not in use would count against the program.
  for (const auto kind : {RLIMIT_AS, RLIMIT_DATA}) {
    if (rlimit limit; getrlimit(kind, &limit) != 0 || limit.rlim_cur != RLIM_INFINITY) {
      return nullptr;
    }
  }
  const size_t size = RoundUp(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE), kHugePage);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* range = mmap(nullptr, size + kHugePage, PROT_NONE, flags, -1, 0);
  if (range == MAP_FAILED) return nullptr;
  PreferHugePages(range, size + kHugePage);
  return new Pool(RoundUp(reinterpret_cast<uintptr_t>(range), kHugePage), size);
}

}  // namespace

bool UsePool(const char* library, const char* allocate, const char* release) {
  static const bool is_used = [&] {
    const Import allocating(library, allocate), releasing(library, release);
    if (!allocating.original() || !releasing.original()) return false;
    torch_allocate = reinterpret_cast<decltype(torch_allocate)>(allocating.original());
    torch_release = reinterpret_cast<decltype(torch_release)>(releasing.original());
    if (!(pool = NewPool())) return false;
    void (*const after_fork)() = [] { pool.load()->AfterFork(); };
    pthread_atfork([] { pool.load()->BeforeFork(); }, after_fork, after_fork);
    // In this order, so that torch's own function is never given one of our blocks.
    return releasing.Redirect(reinterpret_cast<void*>(Release)) &&
           allocating.Redirect(reinterpret_cast<void*>(Allocate));
  }();
  return is_used;
}

PoolScope::PoolScope() : was_in_call_(std::exchange(is_in_call, true)) {}

PoolScope::~PoolScope() {
  is_in_call = was_in_call_;
  if (std::exchange(must_trim, false)) pool.load()->Trim(kKept);
}

void TrimPool() {
  if (pool) pool.load()->Trim(0);
}

size_t PoolBytesInUse() { return pool ? pool.load()->BytesInUse() : 0; }

}  // namespace jaxtorch
