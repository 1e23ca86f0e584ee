// The calls to the operating system that differ between Linux and macOS.
#pragma once

#include <pthread.h>
#include <sys/mman.h>

#include <cstddef>

namespace jaxtorch {

// Only Linux takes such advice.
inline void PreferHugePages([[maybe_unused]] void* start, [[maybe_unused]] size_t bytes) {
#if defined(__linux__)
  madvise(start, bytes, MADV_HUGEPAGE);
#endif
}

// Debuggers and profilers show the name.
inline void NameThisThread(const char* name) {
#if defined(__APPLE__)
  pthread_setname_np(name);
#else
  pthread_setname_np(pthread_self(), name);
#endif
}

// Starts a detached thread whose stack is deep enough for Python. Returns whether it could.
inline bool StartThread(void* (*body)(void*), void* argument) {
  pthread_attr_t attributes;
  if (pthread_attr_init(&attributes) != 0) return false;
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
#if defined(__APPLE__)
  // The default there is 512 KiB. This is the size that Python gives its own threads.
  pthread_attr_setstacksize(&attributes, 16 << 20);
#endif
  pthread_t thread;
  const bool has_started = pthread_create(&thread, &attributes, body, argument) == 0;
  pthread_attr_destroy(&attributes);
  return has_started;
}

}  // namespace jaxtorch
