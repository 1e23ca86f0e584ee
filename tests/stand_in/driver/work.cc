// What streams are asked to do, and the journal of it that journal.py reads.
#include <atomic>
#include <cstring>
#include <mutex>
#include <sstream>
#include <string>
#include <utility>

#include "machine.h"

namespace stand_in {
namespace {

std::atomic<bool> is_recording{false};
std::mutex journal_mutex;
std::ostringstream& journal = *new std::ostringstream;

std::atomic<int> flag_answer{-1};
std::atomic<bool> refuses_capture{false};

thread_local Graph* capture = nullptr;
thread_local const void* captured_stream = nullptr;

void Note(const char* kind, const char* name, const void* stream, size_t amount = 0) {
  if (!is_recording) return;
  const std::lock_guard lock(journal_mutex);
  journal << kind << '\t' << name << '\t' << CurrentDevice() << '\t'
          << reinterpret_cast<uintptr_t>(stream) << '\t' << amount << '\n';
}

template <typename Step>
Code Submit(const char* kind, const char* name, const void* stream, size_t bytes, Step step) {
  if (!CaptureOf(stream)) {
    Note(kind, name, stream, bytes);
    step();
    return kSuccess;
  }
  Note("captured", name, stream, bytes);
  capture->steps.push_back(step);
  capture->is_broken |= refuses_capture;
  return capture->is_broken ? kCaptureInvalidated : kSuccess;
}

}  // namespace

thread_local const void* library_stream = nullptr;

Code Launch(const char* kernel, const void* stream) {
  return Submit("launch", kernel, stream, 0, [] {});
}

Code Copy(void* to, const void* from, size_t bytes, const void* stream) {
  if (!bytes) return kSuccess;
  const bool is_upload = OwnerOf(from) < 0, is_download = !is_upload && OwnerOf(to) < 0;
  const char* direction = is_upload ? "to device" : is_download ? "to host" : "on device";
  return Submit("copy", direction, stream, bytes, [=] {
    std::memmove(HostView(to), HostView(from), bytes);
    if (is_download && flag_answer >= 0)
      std::memset(HostView(to), bytes == 1 && flag_answer, bytes);
  });
}

Code Fill(void* to, uint32_t pattern, size_t width, size_t count, const void* stream) {
  return Submit("fill", "", stream, width * count, [=] {
    char* view = HostView(to);
    if (width == 1) return void(std::memset(view, pattern, count));
    for (size_t i = 0; i < count; ++i) std::memcpy(view + i * width, &pattern, width);
  });
}

Code Synchronise(const char* entry_point, const void* stream) {
  Note("synchronise", entry_point, stream);
  if (!capture) return kSuccess;
  capture->is_broken = true;
  return kForbiddenInCapture;
}

Code MarkEvent(const char* kind, const void* event, const void* stream) {
  Note(kind, "", stream, reinterpret_cast<uintptr_t>(event));
  return kSuccess;
}

Code BeginCapture(const void* stream) {
  if (capture || !stream) return kForbiddenInCapture;
  Note("begin capture", "", stream);
  capture = new Graph;
  captured_stream = stream;
  return kSuccess;
}

Code EndCapture(Graph** graph) {
  *graph = std::exchange(capture, nullptr);
  if (!*graph) return kInvalidValue;
  if (!(*graph)->is_broken) return kSuccess;
  delete std::exchange(*graph, nullptr);
  return kCaptureInvalidated;
}

const Graph* CaptureOf(const void* stream) { return stream == captured_stream ? capture : nullptr; }

Code Replay(const Graph& graph, const void* stream) {
  Note("launch", "CUDA graph", stream, graph.steps.size());
  for (const auto& step : graph.steps) step();
  return kSuccess;
}

extern "C" {

// For the generated entry points of cuBLAS and cuDNN that stand for a kernel.
int stand_in_library_launch(const char* name) { return Launch(name, library_stream); }

// For journal.py.

void stand_in_start_journal() {
  const std::lock_guard lock(journal_mutex);
  journal.str("");
  is_recording = true;
}

const char* stand_in_stop_journal() {
  thread_local std::string text;
  const std::lock_guard lock(journal_mutex);
  is_recording = false;
  return (text = journal.str()).c_str();
}

void stand_in_answer_flags(int answer) { flag_answer = answer; }
void stand_in_refuse_capture(int refuses) { refuses_capture = refuses; }

}  // extern "C"
}  // namespace stand_in
