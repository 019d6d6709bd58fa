/* Stands in for libcuda.so.1, with the host's memory as the GPU's. It runs no kernel.

   GPU_CAPABILITY and GPU_CUDA describe the card, as 75 and 13000 do a T4 with driver 580. In the folder GPU_FOLDER, the
   file `calls` gets a line for each context, allocation and free, and a file `failed` is a fatal error. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201, ILLEGAL_ADDRESS = 700 };
static char context;
static _Thread_local int depth; /* of this thread's stack of contexts */

static FILE *open_file(const char *name, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("GPU_FOLDER"), name);
    return fopen(path, mode);
}

static int exists(const char *name) {
    FILE *file = open_file(name, "r");
    return file && !fclose(file);
}

static int note(const char *call, uint64_t address, size_t size) {
    FILE *file = open_file("calls", "a");
    fprintf(file, "%s %d %llu %zu\n", call, getpid(), (unsigned long long)address, size);
    return fclose(file);
}

static int status(void) { return !depth ? INVALID_CONTEXT : exists("failed") ? ILLEGAL_ADDRESS : 0; }

int cuInit(unsigned flags) { return flags; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal; }
int cuDriverGetVersion(int *version) { return !(*version = atoi(getenv("GPU_CUDA"))); }
int cuDeviceGetName(char *name, int size, int device) { return snprintf(name, size, "Stand-in %d", device) < 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    int capability = atoi(getenv("GPU_CAPABILITY"));
    *value = attribute == 75 ? capability / 10 : attribute == 76 ? capability % 10 : -1;
    return device;
}

int cuGetErrorString(int error, const char **text) {
    *text = error == ILLEGAL_ADDRESS ? "an illegal memory access" : error == OUT_OF_MEMORY ? "out of memory" : NULL;
    return !*text;
}

int cuDevicePrimaryCtxRetain(void **opened, int device) { return *opened = &context, note("context", device, 0); }
int cuCtxPushCurrent_v2(void *pushed) { return pushed == &context ? depth++, 0 : INVALID_CONTEXT; }
int cuCtxPopCurrent_v2(void **popped) { return *popped = &context, depth--, 0; }
int cuStreamQuery(void *stream) { return stream ? 1 : status(); }
int cuStreamSynchronize(void *stream) { return cuStreamQuery(stream); }

int cuMemAlloc_v2(uint64_t *address, size_t size) {
    if (status()) return status();
    if (size > 1024 && exists("full")) return OUT_OF_MEMORY;
    return note("allocate", *address = (uintptr_t)malloc(size), size);
}

int cuMemcpyHtoD_v2(uint64_t address, const void *source, size_t size) {
    return memcpy((void *)(uintptr_t)address, source, size), status();
}

int cuMemFree_v2(uint64_t address) {
    if (status()) return status();
    note("free", address, 0);
    return free((void *)(uintptr_t)address), 0;
}
