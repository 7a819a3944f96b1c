// The CUDA runtime's objects, with owners and with exceptions.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <memory>
#include <stdexcept>
#include <string>

namespace pdxfer::cuda {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct NoRoom : Error {
  using Error::Error;
};

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  throw Error(std::string("CUDA could not ") + doing + ": " + cudaGetErrorString(status) + ".");
}

// Looked up when first used, so that the module imports where there is no driver.
template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, &found),
        "reach the driver");
  if (!function) throw Error(std::string("The CUDA driver has no ") + name + ".");
  return reinterpret_cast<Function*>(function);
}

// Makes a device current, then puts back the thread's context. Putting back its device instead
// would create a context on GPU 0, of some hundred megabytes, for a thread that had none.
class DeviceScope {
 public:
  explicit DeviceScope(int device) : before_(current_context()) {
    if (device == adopted_device_ && before_ == adopted_context_) return;
    static auto* const set = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
    check(cudaSetDevice(device), "select the device");
    cudaThreadExchangeStreamCaptureMode(&capture_mode_);
    restore_ = set;
  }
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope() {
    if (!restore_) return;
    cudaThreadExchangeStreamCaptureMode(&capture_mode_);
    restore_(before_);
  }

  // Does the same for good, on a thread of pdxfer's own. Its scopes then cost one call, not five.
  static void adopt_thread(int device) {
    check(cudaSetDevice(device), "select the device");
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    adopted_device_ = device;
    adopted_context_ = current_context();
  }

 private:
  static CUcontext current_context() {
    static auto* const get = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
    CUcontext context = nullptr;
    get(&context);
    return context;
  }

  static inline thread_local int adopted_device_ = -1;
  static inline thread_local CUcontext adopted_context_ = nullptr;

  const CUcontext before_;
  decltype(cuCtxSetCurrent)* restore_ = nullptr;
  // In the default mode, polling an event ruins a graph that another thread is capturing.
  cudaStreamCaptureMode capture_mode_ = cudaStreamCaptureModeRelaxed;
};

// For destructors. They drop errors, since the driver may be gone when the process exits.
void clean_up_on(int device, auto clean_up) {
  try {
    const DeviceScope scope(device);
    clean_up();
  } catch (const Error&) {
  }
}

template <auto destroy>
struct Destroy {
  void operator()(auto* handle) const { destroy(handle); }
};

using Stream = std::unique_ptr<CUstream_st, Destroy<cudaStreamDestroy>>;
using Event = std::unique_ptr<CUevent_st, Destroy<cudaEventDestroy>>;
using DeviceBytes = std::unique_ptr<char, Destroy<cudaFree>>;
using PinnedBytes = std::unique_ptr<char, Destroy<cudaFreeHost>>;

// It never waits for the default stream, and its blocks get the first SMs that come free.
inline Stream make_stream() {
  int lowest, highest;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "read the stream priorities");
  cudaStream_t stream;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "create a stream");
  return Stream(stream);
}

// A thread that waits for it sleeps. Until it is first recorded, it counts as fired.
inline Event make_event() {
  cudaEvent_t event;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming | cudaEventBlockingSync),
        "create an event");
  return Event(event);
}

inline void record(const Event& event, cudaStream_t stream) {
  check(cudaEventRecord(event.get(), stream), "record an event");
}

inline void make_wait(cudaStream_t stream, const Event& event) {
  check(cudaStreamWaitEvent(stream, event.get(), 0), "order two streams");
}

inline void wait_for(const Event& event) {
  check(cudaEventSynchronize(event.get()), "finish a copy");
}

inline bool fired(cudaEvent_t event) {
  const cudaError_t status = cudaEventQuery(event);
  if (status != cudaErrorNotReady) check(status, "finish the work before an event");
  return status == cudaSuccess;
}

// Null if the device has no room.
inline DeviceBytes try_allocate(size_t bytes) {
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, bytes);
  if (status != cudaErrorMemoryAllocation) check(status, "allocate device memory");
  return DeviceBytes(static_cast<char*>(memory));
}

inline PinnedBytes allocate_pinned(size_t bytes) {
  void* memory;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocPortable), "allocate pinned memory");
  return PinnedBytes(static_cast<char*>(memory));
}

}  // namespace pdxfer::cuda
