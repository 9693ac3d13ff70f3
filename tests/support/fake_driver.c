/* Stands in for libcuda. It is compiled against NVIDIA's header, so it reads its arguments as the real one does. */
#include <cuda.h>
#include <string.h>

typedef int (*Launch)(const char *name, unsigned programs, unsigned threads, void *stream, int overlaps, void **words);
typedef int (*Copy)(CUdeviceptr destination, CUdeviceptr source, size_t size, void *stream);
Launch on_launch;
Copy on_copy;
int next_failure;

struct CUfunc_st { char name[128]; unsigned shared_bytes; };
static struct CUfunc_st functions[1 << 12];
static _Atomic int loaded;
static char primary;
static _Thread_local void *context;
enum { MOST_SHARED_BYTES = 227 << 10 };

#define NEEDS_CONTEXT if (context != &primary) return CUDA_ERROR_INVALID_CONTEXT

CUresult cuInit(unsigned flags) { return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char **words) { *words = "the stand-in refuses"; return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int index) { *device = index; return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *result, CUdevice device) { *result = (void *)&primary; return CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext current) { context = current; return CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice device) {
    *value = MOST_SHARED_BYTES;
    return name == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* An image is just the name of its kernel. */
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    NEEDS_CONTEXT;
    if (next_failure) return next_failure;
    CUfunction function = &functions[loaded++];
    strcpy(function->name, image);
    *module = (CUmodule)function;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = (CUfunction)module;
    return strcmp((*function)->name, name) ? CUDA_ERROR_NOT_FOUND : CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute name, int value) {
    function->shared_bytes = value;
    int is_valid = name == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= MOST_SHARED_BYTES;
    return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **words, void **extra) {
    NEEDS_CONTEXT;
    int is_flat = c->gridDimY == 1 && c->gridDimZ == 1 && c->blockDimY == 1 && c->blockDimZ == 1;
    if (extra || !is_flat || !c->gridDimX || c->sharedMemBytes != function->shared_bytes || c->numAttrs > 1)
        return CUDA_ERROR_INVALID_VALUE;
    int overlaps = c->numAttrs && c->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
                   && c->attrs->value.programmaticStreamSerializationAllowed == 1;
    return on_launch(function->name, c->gridDimX, c->blockDimX, c->hStream, overlaps, words);
}

CUresult cuMemcpyAsync(CUdeviceptr destination, CUdeviceptr source, size_t size, CUstream stream) {
    NEEDS_CONTEXT;
    return on_copy(destination, source, size, stream);
}
