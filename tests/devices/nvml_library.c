/* Stands in for libnvidia-ml.so.1, so that the real pynvml can be driven without a GPU. */
#include <string.h>

typedef unsigned long long u64;
enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, WHOLE_GPU = 1, MIG_SLICE = 2 };

int nvmlInitWithFlags(unsigned flags) { return OK; }
const char *nvmlErrorString(int code) { return "an error"; }

int nvmlDeviceGetHandleByUUID(const char *uuid, long *handle) {
    *handle = !strcmp(uuid, "GPU-whole") ? WHOLE_GPU : !strcmp(uuid, "MIG-slice") ? MIG_SLICE : 0;
    return *handle ? OK : NOT_FOUND;
}

int nvmlDeviceGetUtilizationRates(long handle, unsigned *rates) {
    rates[0] = 61;
    return handle == WHOLE_GPU ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetPowerUsage(long handle, unsigned *milliwatts) {
    *milliwatts = 250000;
    return handle == WHOLE_GPU ? OK : NOT_SUPPORTED;
}

/* Version 1 counts the driver's reserve as used. */
int nvmlDeviceGetMemoryInfo(long handle, struct { u64 total, free, used; } *memory) {
    memory->used = 1500;
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(long handle, struct { u64 version, total, reserved, free, used; } *memory) {
    memory->reserved = 500, memory->used = 1000;
    return OK;
}
