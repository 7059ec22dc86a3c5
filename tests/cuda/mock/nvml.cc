// A mock of NVIDIA's management library, under the real pynvml. It reports on runtime.cc's GPUs.

#include <cstddef>
#include <cstring>

extern "C" {

extern size_t mock_allocated_bytes;
int cudaGetDeviceCount(int* count);
int cudaStreamQuery(void* stream);

constexpr int kNotFound = 6;

struct Utilisation {
  unsigned gpu, memory;
};

struct Memory {
  unsigned version;
  unsigned long long total, reserved, free, used;
};

int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }
int nvmlInitWithFlags(unsigned) { return 0; }

int nvmlDeviceGetCount_v2(int* count) {
  cudaGetDeviceCount(count);
  return 0;
}

int nvmlDeviceGetHandleByUUID(const char* uuid, void** handle) {
  *handle = &mock_allocated_bytes;
  return std::strncmp(uuid, "GPU-a", 5) ? kNotFound : 0;
}

int nvmlDeviceGetUtilizationRates(void*, Utilisation* rates) {
  rates->gpu = cudaStreamQuery(nullptr) ? 100 : 0;
  return 0;
}

int nvmlDeviceGetMemoryInfo_v2(void*, Memory* memory) {
  memory->used = mock_allocated_bytes;
  return 0;
}

int nvmlDeviceGetPowerUsage(void*, unsigned* milliwatts) {
  *milliwatts = 100000;
  return 0;
}

// Torch looks these up for its message about running out of memory.
int nvmlDeviceGetHandleByPciBusId_v2() { return 0; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return 0; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return 0; }
int nvmlDeviceGetGpuFabricInfoV() { return 0; }
int nvmlSystemGetCudaDriverVersion_v2() { return 0; }

int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count) {
  *count = 0;
  return 0;
}

}  // extern "C"
