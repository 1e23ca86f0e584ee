// cuBLAS and cuDNN: the entry points whose answers their callers read. Every size is made up.
#include <cudnn_version.h>

#include <cstring>
#include <vector>

#include "machine.h"

using namespace stand_in;

namespace {

constexpr int kCublasVersion[] = {13, 1, 0};
constexpr int kCudnnVersion[] = {CUDNN_MAJOR, CUDNN_MINOR, CUDNN_PATCHLEVEL};
// Not zero, so that a workspace which goes from the forward to the backward pass shows.
constexpr size_t kReserveBytes = 4096;

struct TensorDescriptor {
  int dtype;
  std::vector<int> shape;
};

// One weight matrix or bias vector of a recurrent network, inside its one buffer.
struct Part {
  size_t offset;
  int rows, columns;
};

struct RnnDescriptor {
  int dtype;
  // By layer and direction, and then by cuDNN's number for the matrix.
  std::vector<std::vector<Part>> matrices, biases;
  size_t bytes;
};

Code Describe(const RnnDescriptor& rnn, const std::vector<Part>& parts, size_t number, char* buffer,
              TensorDescriptor* tensor, char** address) {
  if (number >= parts.size()) return Answer(address, nullptr);
  if (tensor) *tensor = {rnn.dtype, {1, parts[number].rows, parts[number].columns}};
  return Answer(address, buffer + parts[number].offset);
}

}  // namespace

extern "C" {

Code cublasCreate_v2(void** handle) { return Answer(handle, NewHandle()); }
[[gnu::alias("cublasCreate_v2")]] Code cublasLtCreate(void**);
[[gnu::alias("cublasCreate_v2")]] Code cublasLtMatmulDescCreate(void**);
[[gnu::alias("cublasCreate_v2")]] Code cublasLtMatmulPreferenceCreate(void**);
[[gnu::alias("cublasCreate_v2")]] Code cublasLtMatrixLayoutCreate(void**);
[[gnu::alias("cublasCreate_v2")]] Code cudnnCreate(void**);
Code cublasSetStream_v2(void*, void* stream) { return Answer(&library_stream, stream); }
[[gnu::alias("cublasSetStream_v2")]] Code cudnnSetStream(void*, void*);
Code cudnnGetStream(void*, void** stream) { return Answer(stream, library_stream); }

// cuBLAS.

Code cublasGetProperty(int part, int* value) { return Answer(value, kCublasVersion[part]); }
size_t cublasLtGetVersion() { return kCublasVersion[0] * 10000 + kCublasVersion[1] * 100; }
Code cublasGetVersion_v2(void*, int* version) { return Answer(version, cublasLtGetVersion()); }
Code cublasGetMathMode(void*, int* mode) { return Answer(mode, 0); }
Code cublasGetPointerMode_v2(void*, int* mode) { return Answer(mode, 0); }
Code cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int,
                                    void* algorithm, int* count) {
  std::memset(algorithm, 0, 96);  // The size of cublasLtMatmulHeuristicResult_t.
  return Answer(count, 1);
}
Code cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                    void*, void*, void*, size_t, void* stream) {
  return Launch(__func__, stream);
}

// cuDNN.

size_t cudnnGetVersion() { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion() { return kCudaVersion; }
Code cudnnGetProperty(int part, int* value) { return Answer(value, kCudnnVersion[part]); }
const char* cudnnGetErrorString() { return "the stand-in refused"; }
Code cudnnGetLastErrorString(char* text) { return Answer(text, '\0'); }

// Convolutions and attention are graphs. Each has one engine, with no knobs and no workspace.
Code cudnnBackendCreateDescriptor(int, void** handle) { return Answer(handle, NewHandle()); }
Code cudnnBackendGetAttribute(void*, int attribute, int type, int64_t room, int64_t* count,
                              void* values) {
  enum { kInt64 = 3, kDescriptor = 15, kInt32 = 23 };
  enum { kKnobChoices = 302, kEngineCount = 802, kKnobInfo = 1302 };
  const bool is_knob = attribute == kKnobChoices || attribute == kKnobInfo;
  if (room && type == kInt32) Answer(static_cast<int32_t*>(values), 0);
  if (room && type == kInt64) Answer(static_cast<int64_t*>(values), attribute == kEngineCount);
  return Answer(count, type == kInt64 || (type == kDescriptor && !is_knob));
}

Code cudnnCreateTensorDescriptor(void** tensor) { return Answer(tensor, new TensorDescriptor{}); }
Code cudnnDestroyTensorDescriptor(TensorDescriptor* tensor) {
  delete tensor;
  return kSuccess;
}
Code cudnnGetTensorNdDescriptor(TensorDescriptor* tensor, int, int* dtype, int* rank, int* shape,
                                int* strides) {
  int elements = 1;
  for (size_t axis = tensor->shape.size(); axis--; elements *= shape[axis]) {
    shape[axis] = tensor->shape[axis];
    strides[axis] = elements;
  }
  Answer(dtype, tensor->dtype);
  return Answer(rank, tensor->shape.size());
}

Code cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(void*, int, int, void*, void*, void*,
                                                              void*, void*, size_t* bytes) {
  return Answer(bytes, 0);
}
Code cudnnGetBatchNormalizationBackwardExWorkspaceSize(void*, int, int, void*, void*, void*, void*,
                                                       void*, void*, void*, size_t* bytes) {
  return Answer(bytes, 0);
}
// Only the mode for channels-last tensors has a reserve.
Code cudnnGetBatchNormalizationTrainingExReserveSpaceSize(void*, int mode, int, void*, void*,
                                                          size_t* bytes) {
  enum { kSpatialPersistent = 2 };
  return Answer(bytes, mode == kSpatialPersistent ? kReserveBytes : 0);
}

Code cudnnDropoutGetStatesSize(void*, size_t* bytes) { return Answer(bytes, kReserveBytes); }
Code cudnnCreateRNNDescriptor(void** rnn) { return Answer(rnn, new RnnDescriptor{}); }
Code cudnnDestroyRNNDescriptor(RnnDescriptor* rnn) {
  delete rnn;
  return kSuccess;
}
// All matrices come first in the buffer, and then all biases.
Code cudnnSetRNNDescriptor_v8(RnnDescriptor* rnn, int, int cell, int has_bias, int is_two_way, int,
                              int dtype, int, int, int inputs, int hidden, int outputs,
                              int layers) {
  enum { kLstm = 2, kGru = 3, kFloat = 0, kDouble = 1 };
  const int gates = cell == kLstm ? 4 : cell == kGru ? 3 : 1, directions = 1 + is_two_way;
  const size_t width = dtype == kDouble ? 8 : dtype == kFloat ? 4 : 2;
  if (!outputs) outputs = hidden;
  *rnn = {dtype, {}, {}, 0};
  const auto add = [&](std::vector<Part>& parts, int count, int rows, int columns) {
    for (; count--; rnn->bytes += width * rows * columns) {
      parts.push_back({rnn->bytes, rows, columns});
    }
  };
  for (int i = 0; i < layers * directions; ++i) {
    auto& parts = rnn->matrices.emplace_back();
    add(parts, gates, hidden, i < directions ? inputs : outputs * directions);
    add(parts, gates, hidden, outputs);
    add(parts, outputs != hidden, outputs, hidden);
  }
  for (int i = 0; i < layers * directions; ++i) {
    add(rnn->biases.emplace_back(), has_bias ? 2 * gates : 0, hidden, 1);
  }
  return kSuccess;
}
Code cudnnGetRNNWeightSpaceSize(void*, RnnDescriptor* rnn, size_t* bytes) {
  return Answer(bytes, rnn->bytes);
}
Code cudnnGetRNNWeightParams(void*, RnnDescriptor* rnn, int layer, size_t, char* buffer, int number,
                             TensorDescriptor* matrix, char** matrix_address,
                             TensorDescriptor* bias, char** bias_address) {
  Describe(*rnn, rnn->matrices[layer], number, buffer, matrix, matrix_address);
  return Describe(*rnn, rnn->biases[layer], number, buffer, bias, bias_address);
}
Code cudnnGetRNNTempSpaceSizes(void*, void*, int is_training, void*, size_t* workspace,
                               size_t* reserve) {
  Answer(workspace, kReserveBytes);
  return Answer(reserve, is_training ? kReserveBytes : 0);
}

}  // extern "C"
