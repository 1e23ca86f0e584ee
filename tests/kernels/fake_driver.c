/* Stands in for libcuda, so that Triton's real launcher can run with no GPU. */
#include <stddef.h>

typedef struct {
  unsigned grid[3], block[3], shared;
  void *stream;
} LaunchConfig;

void (*on_launch)(unsigned programs, void *stream, void **parameters);

int cuLaunchKernelEx(const LaunchConfig *config, void *function, void **parameters, void **extra) {
  on_launch(config->grid[0] * config->grid[1] * config->grid[2], config->stream, parameters);
  return 0;
}

/* Each of these answers through its first argument. */
#define ANSWER(name, type, value) \
  int name(type *answer) {        \
    *answer = (type)(value);      \
    return 0;                     \
  }
ANSWER(cuCtxGetCurrent, size_t, 1)
ANSWER(cuCtxGetDevice, int, 0)
ANSWER(cuDeviceGet, int, 0)
ANSWER(cuDeviceGetAttribute, int, 48 * 1024)
ANSWER(cuDriverGetVersion, int, 13000)
ANSWER(cuFuncGetAttribute, int, 1024)
ANSWER(cuModuleGetFunction, size_t, 1)
ANSWER(cuModuleLoadData, size_t, 1)

int cuModuleUnload(void *module) { return 0; }
int cuInit(unsigned flags) { return 0; }
