/* As much of the CUDA driver as Triton's launcher links against. A launch goes to the function that Python provides. */

#include <cuda.h>
#include <stdint.h>

typedef CUresult (*Launch)(CUfunction, CUstream, unsigned x, unsigned y, unsigned z, unsigned threads,
                           unsigned shared_bytes, unsigned cluster_blocks, int cooperative, void **parameters);

static Launch launch;
static int multiprocessors, shared_bytes;
static uintptr_t functions;
static _Thread_local CUcontext context; /* a new thread has none, like autograd's */

void configure(Launch handler, int multiprocessor_count, int shared_limit) {
  launch = handler, multiprocessors = multiprocessor_count, shared_bytes = shared_limit;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  int cooperative = 0;
  unsigned cluster_blocks = 1;
  for (const CUlaunchAttribute *each = config->attrs; each < config->attrs + config->numAttrs; each++) {
    if (each->id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) cooperative = each->value.cooperative;
    if (each->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) cluster_blocks = each->value.clusterDim.x;
  }
  if (!context) return CUDA_ERROR_INVALID_CONTEXT;
  return launch(function, config->hStream, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                config->sharedMemBytes, cluster_blocks, cooperative, parameters);
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = error == CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE ? "too many blocks in cooperative launch"
          : error == CUDA_ERROR_INVALID_CONTEXT            ? "invalid device context"
                                                           : "unspecified launch failure";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
  case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = multiprocessors; break;
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = shared_bytes; break;
  case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: *value = 65536; break;
  case CU_DEVICE_ATTRIBUTE_WARP_SIZE: *value = 32; break;
  default: *value = 0;
  }
  return CUDA_SUCCESS;
}

#define ANSWER(assignment) { assignment; return CUDA_SUCCESS; }

CUresult cuCtxGetCurrent(CUcontext *current) ANSWER(*current = context)
CUresult cuCtxSetCurrent(CUcontext current) ANSWER(context = current)
CUresult cuCtxGetDevice(CUdevice *device) ANSWER(*device = 0)
CUresult cuDeviceGet(CUdevice *device, int ordinal) ANSWER(*device = ordinal)
CUresult cuDevicePrimaryCtxRetain(CUcontext *primary, CUdevice device) ANSWER(*primary = (CUcontext)1)
CUresult cuDriverGetVersion(int *version) ANSWER(*version = CUDA_VERSION)
CUresult cuModuleLoadData(CUmodule *module, const void *image) ANSWER(*module = (CUmodule)1)
CUresult cuModuleUnload(CUmodule module) ANSWER()
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
    ANSWER(*function = (CUfunction)++functions)
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function)
    ANSWER(*value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0)
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) ANSWER()
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) ANSWER()
CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr pointer)
    ANSWER(*(CUdeviceptr *)data = pointer)
CUresult cuOccupancyMaxActiveClusters(int *count, CUfunction function, const CUlaunchConfig *config)
    ANSWER(*count = multiprocessors / config->attrs[0].value.clusterDim.x)

/* Only printf in a kernel needs these. */
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return CUDA_ERROR_NOT_SUPPORTED; }
