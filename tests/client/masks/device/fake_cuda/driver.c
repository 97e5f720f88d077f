/* A CUDA driver with two GPUs whose memory is files. It is compiled against the real cuda.h,
 * so its symbols and signatures are the real ones. */
#include <cuda.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static struct { CUdeviceptr base; size_t size; char name[16]; } mapped[256];
static int used;

static const char *path_of(const char *name) {
    static char path[4096];
    snprintf(path, sizeof path, "%s/%.15s", getenv("FAKE_GPU_MEMORY"), name);
    return path;
}

static int find(CUdeviceptr pointer) {
    for (int i = 0; i < used; i++)
        if (mapped[i].base == pointer) return i;
    return -1;
}

static CUresult map(CUdeviceptr *pointer, const char *name, size_t create) {
    int file = open(path_of(name), O_RDWR | (create ? O_CREAT : 0), 0600);
    if (file < 0 || (create && ftruncate(file, create))) return CUDA_ERROR_INVALID_HANDLE;
    size_t size = lseek(file, 0, SEEK_END);
    int sharing = getenv("FAKE_GPU_LOSES_WRITES") ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    *pointer = (CUdeviceptr)mmap(0, size, PROT_READ | PROT_WRITE, sharing, file, 0);
    close(file);
    mapped[used].base = *pointer;
    mapped[used].size = size;
    snprintf(mapped[used++].name, 16, "%s", name);
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) { return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { *count = 2; return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int number) { *device = number; return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult status, const char **text) { *text = "invalid"; return 0; }

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    memset(uuid->bytes, 0, 16);
    uuid->bytes[15] = getenv("FAKE_GPUS")[device];
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *pointer, size_t size) {
    char name[16];
    snprintf(name, sizeof name, "%d-%d", getpid(), used);
    return map(pointer, name, size);
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr pointer) {
    if (find(pointer) < 0) return CUDA_ERROR_INVALID_VALUE;
    memcpy(handle->reserved + 48, mapped[find(pointer)].name, 16);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *pointer, CUipcMemHandle handle, unsigned flags) {
    return map(pointer, handle.reserved + 48, 0);
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *size, CUdeviceptr pointer) {
    if (find(pointer) < 0) return CUDA_ERROR_NOT_FOUND;
    *size = mapped[find(pointer)].size;
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr pointer) {
    int i = find(pointer);
    if (i < 0) return CUDA_ERROR_INVALID_VALUE;
    mapped[i].base = 0;
    return munmap((void *)pointer, mapped[i].size);
}

CUresult cuMemFree(CUdeviceptr pointer) {
    if (find(pointer) >= 0) unlink(path_of(mapped[find(pointer)].name));
    return cuIpcCloseMemHandle(pointer);
}
