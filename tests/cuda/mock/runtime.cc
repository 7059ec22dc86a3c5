// A mock CUDA runtime, preloaded under the real CUDA build of torch. It shows two GPUs.
//
// Device memory is host memory, and copies happen at once. Kernels do nothing here; kernels.py
// computes their results. Time is modelled apart from the data: each stream is busy until some
// moment, which events report and synchronising waits for. Any call that is not defined here
// succeeds and does nothing (see __main__.py).

#include <dlfcn.h>
#include <driver_types.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Graph = std::vector<std::function<void()>>;

constexpr int kDevices = 2;
constexpr size_t kMemory = size_t{80} << 30;
constexpr size_t kLargestAllocation = size_t{2} << 30;  // a larger one is "out of memory"

struct Stream {
  Time busy_until;
  Graph* capture = nullptr;  // while it is being captured
  unsigned long long capture_id = 0;
  int capture_mode = 0;
  bool is_spoiled = false;  // by a call that a capture forbids
};

struct Event {
  bool is_timed;
  Time fires_at;  // zero until it is recorded
};

thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;
thread_local Stream* replaying_on = nullptr;
thread_local int thread_capture_mode = cudaStreamCaptureModeGlobal;
std::recursive_mutex streams_mutex;
Stream default_streams[kDevices];
std::vector<Stream*> created_streams;
unsigned long long captures = 0;
const void* spin_kernel = nullptr;  // of torch.cuda._sleep, the one kernel that takes time

cudaError_t fail(cudaError_t error) { return last_error = error; }

cudaError_t succeed() { return cudaSuccess; }

Stream* stream_of(Stream* handle) { return handle ? handle : &default_streams[current_device]; }

// When a stream can start its next work. Other processes may have the GPU for a while first.
Time next_start(Stream* stream) {
  const char* wait_ms = std::getenv("MOCK_CUDA_SHARED_MS");
  Time now = Clock::now();
  if (stream->busy_until > now) return stream->busy_until;
  return now + std::chrono::milliseconds(wait_ms ? std::atoi(wait_ms) : 0);
}

cudaError_t enqueue(Stream* handle, std::function<void()> work) {
  if (Graph* graph = stream_of(handle)->capture) {
    graph->push_back(work);
  } else {
    work();
  }
  return cudaSuccess;
}

cudaError_t wait_for(Stream* stream) {
  if (stream->capture) {
    stream->is_spoiled = true;
    return fail(cudaErrorStreamCaptureUnsupported);
  }
  std::this_thread::sleep_until(stream->busy_until);
  return cudaSuccess;
}

// By default, a thread that reads an event spoils the captures of all other threads.
void disturb_captures() {
  if (thread_capture_mode == cudaStreamCaptureModeRelaxed) return;
  std::lock_guard lock(streams_mutex);
  for (Stream* stream : created_streams) {
    if (stream->capture && stream->capture_mode == cudaStreamCaptureModeGlobal) {
      stream->is_spoiled = true;
    }
  }
}

}  // namespace

extern "C" {

// ---- Devices and errors

cudaError_t cudaGetDeviceCount(int* count) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  *count = visible && !*visible ? 0 : kDevices;
  return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device >= kDevices) return fail(cudaErrorInvalidDevice);
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = 13000;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int number) {
  *device = {};
  std::strcpy(device->name, "mock GPU");
  std::memset(&device->uuid, 0xa0 + number, sizeof device->uuid);
  device->major = 9;
  device->totalGlobalMem = kMemory;
  device->multiProcessorCount = 132;
  device->warpSize = 32;
  device->maxBlocksPerMultiProcessor = 32;
  device->maxThreadsPerBlock = 1024;
  device->maxThreadsPerMultiProcessor = 2048;
  device->sharedMemPerBlock = 48 << 10;
  device->sharedMemPerBlockOptin = device->sharedMemPerMultiprocessor = 227 << 10;
  device->regsPerBlock = device->regsPerMultiprocessor = 65536;
  for (int axis = 0; axis < 3; axis++) {
    device->maxThreadsDim[axis] = axis < 2 ? 1024 : 64;
    device->maxGridSize[axis] = axis ? 65535 : 2147483647;
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, int, int) {
  *value = 1;
  return cudaSuccess;
}

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

// ---- Memory

size_t mock_allocated_bytes = 0;  // nvml.cc reports it

cudaError_t cudaHostAlloc(void** memory, size_t size, unsigned) {
  if (size > kLargestAllocation) return fail(cudaErrorMemoryAllocation);
  *memory = std::aligned_alloc(4096, (size + 4095) / 4096 * 4096);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t size) {
  if (cudaError_t error = cudaHostAlloc(memory, size, 0)) return error;
  mock_allocated_bytes += size;
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  std::free(memory);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* memory) { return cudaFree(memory); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = kMemory;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void*) {
  *attributes = {};
  attributes->type = cudaMemoryTypeHost;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, int, Stream* stream) {
  return enqueue(stream, [=] { std::memmove(to, from, size); });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, Stream* stream) {
  return cudaMemcpyAsync(to, from, size, 0, stream);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, Stream* stream) {
  return enqueue(stream, [=] { std::memset(to, value, size); });
}

// ---- Streams

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(Stream** stream, unsigned) {
  std::lock_guard lock(streams_mutex);
  created_streams.push_back(*stream = new Stream);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(Stream** stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamSynchronize(Stream* stream) { return wait_for(stream_of(stream)); }

cudaError_t cudaStreamQuery(Stream* stream) {
  return stream_of(stream)->busy_until > Clock::now() ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  std::lock_guard lock(streams_mutex);
  for (Stream* stream : created_streams) {
    if (cudaError_t error = wait_for(stream)) return error;
  }
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaStreamWaitEvent(Stream* handle, Event* event, unsigned) {
  Stream* stream = stream_of(handle);
  stream->busy_until = std::max(stream->busy_until, event->fires_at);
  return cudaSuccess;
}

// ---- Events

cudaError_t cudaEventCreateWithFlags(Event** event, unsigned flags) {
  *event = new Event{!(flags & cudaEventDisableTiming), {}};
  return cudaSuccess;
}

cudaError_t cudaEventCreate(Event** event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventRecord(Event* event, Stream* handle) {
  Stream* stream = stream_of(handle);
  event->fires_at = stream->busy_until = next_start(stream);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(Event* event, Stream* stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(Event* event) {
  disturb_captures();
  return event->fires_at > Clock::now() ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaEventSynchronize(Event* event) {
  std::this_thread::sleep_until(event->fires_at);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* ms, Event* start, Event* end) {
  for (Event* event : {start, end}) {
    if (!event->is_timed || event->fires_at == Time{}) return fail(cudaErrorInvalidResourceHandle);
    if (cudaEventQuery(event)) return fail(cudaErrorNotReady);
  }
  *ms = std::chrono::duration<float, std::milli>(end->fires_at - start->fires_at).count();
  return cudaSuccess;
}

// ---- Kernels

void __cudaRegisterFunction(void**, const void* kernel, char*, const char* name) {
  if (std::strstr(name, "spin_kernel")) spin_kernel = kernel;
}

// The compiler's code for `kernel<<<...>>>` passes the stream through these two.
thread_local Stream* configured_stream = nullptr;

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, Stream* stream) {
  configured_stream = stream;
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, Stream** stream) {
  *stream = configured_stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3, dim3, void** args, size_t, Stream* handle) {
  if (kernel != spin_kernel) return cudaSuccess;
  std::chrono::nanoseconds length(*static_cast<int64_t*>(args[0]));  // a cycle takes 1 ns
  return enqueue(handle, [length, launched_on = stream_of(handle)] {
    Stream* stream = replaying_on ? replaying_on : launched_on;
    stream->busy_until = next_start(stream) + length;
  });
}

cudaError_t cudaLaunchHostFunc(Stream* stream, void (*function)(void*), void* data) {
  return enqueue(stream, [=] { function(data); });
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->binaryVersion = attributes->ptxVersion = 90;
  return cudaSuccess;
}

// ---- Graphs

cudaError_t cudaStreamBeginCapture(Stream* stream, int mode) {
  if (!stream) return fail(cudaErrorStreamCaptureUnsupported);
  stream->capture_mode = mode;
  stream->capture = new Graph;
  stream->capture_id = ++captures;
  stream->is_spoiled = false;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(Stream* stream, Graph** graph) {
  *graph = stream->is_spoiled ? nullptr : stream->capture;
  stream->capture = nullptr;
  return *graph ? cudaSuccess : fail(cudaErrorStreamCaptureInvalidated);
}

cudaError_t cudaStreamIsCapturing(Stream* handle, cudaStreamCaptureStatus* status) {
  Stream* stream = stream_of(handle);
  *status = !stream->capture     ? cudaStreamCaptureStatusNone
            : stream->is_spoiled ? cudaStreamCaptureStatusInvalidated
                                 : cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(Stream* handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, Graph** graph, void**, void**,
                                     size_t* dependencies) {
  if (id) *id = stream_of(handle)->capture_id;
  if (graph) *graph = stream_of(handle)->capture;
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(handle, status);
}

cudaError_t cudaGraphGetNodes(Graph*, void*, size_t* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(Graph** runnable, Graph* graph, unsigned long long) {
  *runnable = graph;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(Graph* graph, Stream* stream) {
  replaying_on = stream_of(stream);
  for (auto& work : *graph) work();
  replaying_on = nullptr;
  return cudaSuccess;
}

// ---- The driver and cuBLAS

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long, int* status) {
  void* defined = dlsym(RTLD_DEFAULT, name);
  *function = defined ? defined : reinterpret_cast<void*>(succeed);
  if (status) *status = 0;
  return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = 1;
  return 0;
}

int cuCtxGetCurrent(void** context) {
  *context = &default_streams[current_device];
  return 0;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, thread_capture_mode);
  return 0;
}

int cublasCreate_v2(void** handle) {
  *handle = new char;
  return 0;
}

int cublasLtCreate(void** handle) { return cublasCreate_v2(handle); }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* algorithms) {
  *algorithms = 1;
  return 0;
}

}  // extern "C"
