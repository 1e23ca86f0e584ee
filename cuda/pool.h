// Memory for the large CPU tensors that torch makes during a call.
//
// glibc seldom reuses a freed aligned block for the next of its size, and returns the rest to the
// system between operators. A step then spends up to a fifth of its time on page faults. The pool
// hands the same huge pages out again, as torch's own allocator does on CUDA.
#pragma once

#include <cstddef>

namespace jaxtorch {

// Puts the pool in front of a library's `void* allocate(size_t)` and `void release(void*)`.
// Returns whether it could. If not, as on macOS, torch allocates as it always does.
bool UsePool(const char* library, const char* allocate, const char* release);

// While one lives, this thread's large tensors come from the pool. They may outlive it, and any
// thread may free them.
class PoolScope {
 public:
  PoolScope();
  PoolScope(const PoolScope&) = delete;
  PoolScope& operator=(const PoolScope&) = delete;
  ~PoolScope();

 private:
  const bool was_in_call_;
};

// Returns all of the pool's unused pages to the system.
void TrimPool();

size_t PoolBytesInUse();

}  // namespace jaxtorch
