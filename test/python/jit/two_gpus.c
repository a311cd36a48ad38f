// A driver with two devices and a stack of contexts for each thread. Device d's context is 100 + d.
#include <dlfcn.h>
#include <string.h>

#define INVALID_CONTEXT 201
#define NOT_FOUND 500

static __thread long stack[8];
static __thread int top;
int shared_memory, launches;

int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuGetErrorString(int status, const char **text) { *text = "it was refused"; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDevicePrimaryCtxRetain(long *context, int device) { *context = 100 + device; return 0; }
int cuCtxGetCurrent(long *context) { *context = stack[top]; return 0; }
int cuCtxSetCurrent(long context) { stack[top] = context; return 0; }
int cuCtxPushCurrent(long context) { stack[++top] = context; return 0; }
int cuCtxPopCurrent(long *context) { *context = stack[top--]; return 0; }
int cuCtxGetDevice(int *device) { *device = stack[top] - 100; return stack[top] ? 0 : INVALID_CONTEXT; }

// A module, and so a function, is the context that loaded it.
int cuModuleLoadData(long *module, const char *image) {
  *module = stack[top];
  return memcmp(image, "\177ELF", 4) ? 200 : stack[top] ? 0 : INVALID_CONTEXT;
}
int cuModuleGetFunction(long *function, long module, const char *name) {
  *function = module;
  return strcmp(name, "run_jobs") ? NOT_FOUND : 0;
}
int cuFuncSetAttribute(long function, int attribute, int value) { shared_memory = value; return attribute != 8; }
int cuLaunchKernelEx(void *config, long function) { launches++; return function == stack[top] ? 0 : INVALID_CONTEXT; }

// This is how cuda-bindings finds all the others.
int cuGetProcAddress_v2(const char *name, void **function) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), strcmp(name, "cuGetProcAddress") ? name : __func__);
  return 0;
}
