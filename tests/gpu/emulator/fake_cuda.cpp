// A FAKE of the CUDA runtime and driver, for machines with no GPU. It stands in for kernel.cu and
// libcudart under the real executor, and runs the real kernel body on the host.
//
// It is as awkward as CUDA's rules allow. Work runs late, and streams interleave at random. Device
// addresses and the aliases of pinned memory carry a tag, so the CPU faults on them, and a kernel
// aborts on an address without one. It cannot show races inside a kernel, visibility or speed.
#include <cuda.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "cuda/kernel.h"

// A step returns false while it has to wait.
struct CUstream_st {
  std::deque<std::function<bool()>> steps;
};

struct CUevent_st {
  std::shared_ptr<bool> fired = std::make_shared<bool>(true);
};

namespace {

constexpr uint64_t kDevice = 1ull << 56, kAlias = 1ull << 57, kOddAlias = 1ull << 58;

struct Allocation {
  size_t bytes;
  int fd;
};

struct IpcHandle {
  int pid, fd;
  size_t bytes;
};

struct Gpu {
  std::mutex mutex;
  std::list<CUstream_st> streams{1};  // the first is the default stream
  std::map<uint64_t, size_t> pinned;
  std::map<uint64_t, Allocation> allocations;
  std::map<std::string, int64_t> values;  // what tests set and what they count
  std::minstd_rand random;
};

Gpu& gpu = *new Gpu;  // outlives the executors that are destroyed at exit
thread_local CUcontext context;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
std::atomic<int64_t> calls;  // of the runtime and the driver, by anybody

uint64_t number(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }
char* real(uint64_t address) { return reinterpret_cast<char*>(address & (kDevice - 1)); }
CUstream_st& queue(cudaStream_t stream) { return stream ? *stream : gpu.streams.front(); }

void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "fake CUDA: %s\n", rule);
  std::abort();
}

// Held through each call of the runtime.
struct Call : std::unique_lock<std::mutex> {
  Call() : unique_lock(gpu.mutex) {
    ++calls;
    require(context, "the thread has no current device");
  }

  // For the calls that CUDA forbids while another thread captures a graph.
  void disturb_captures() {
    gpu.values["ruined_captures"] +=
        gpu.values["capturing"] && capture_mode == cudaStreamCaptureModeGlobal;
  }

  void advance() {
    if (gpu.values["paused"]) return;
    std::vector<CUstream_st*> busy;
    for (CUstream_st& stream : gpu.streams) {
      if (!stream.steps.empty()) busy.push_back(&stream);
    }
    if (busy.empty()) return;
    auto& steps = busy[gpu.random() % busy.size()]->steps;
    for (int burst = 1 + gpu.random() % 8; burst-- && !steps.empty() && steps.front()();) {
      steps.pop_front();
    }
  }

  void wait_until(auto done) {
    disturb_captures();
    while (!done()) {
      advance();
      unlock();
      sched_yield();
      lock();
    }
  }

  cudaError_t enqueue(cudaStream_t stream, std::function<bool()> step) {
    queue(stream).steps.push_back(std::move(step));
    return cudaSuccess;
  }
};

template <class Map>
auto containing(Map& ranges, uint64_t address, auto bytes_of) {
  auto after = ranges.upper_bound(address);
  if (after == ranges.begin()) return ranges.end();
  const auto range = std::prev(after);
  return address < range->first + bytes_of(range->second) ? range : ranges.end();
}

auto pinned_at(uint64_t address) { return containing(gpu.pinned, address, std::identity()); }

auto allocation_at(uint64_t address) {
  return containing(gpu.allocations, address, std::mem_fn(&Allocation::bytes));
}

bool is_on_device(uint64_t address) {
  return address & kDevice || allocation_at(address) != gpu.allocations.end();
}

uint64_t for_kernel(uint64_t address) {
  require(address & kAlias || is_on_device(address),
          "a kernel was given a host address, not its alias");
  return number(real(address));
}

template <uint32_t kUnroll>
void run_grid(const pdxfer::cuda::Launch& launch, uint32_t warps) {
  for (uint32_t warp = warps; warp--;) {
    pdxfer::cuda::copy_tiles<kUnroll>(launch, warp, warps, [](auto work) {
      for (uint32_t lane = 0; lane < pdxfer::cuda::kWarp; ++lane) work(lane);
    });
  }
}

// With "gpudirect" the address has no tag, so that UCX can stand in for a card that reaches it.
void* map_device_memory(int fd, size_t bytes, int sharing = MAP_SHARED) {
  const uint64_t address = number(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, sharing, fd, 0)) |
                           (gpu.values["gpudirect"] ? 0 : kDevice);
  gpu.allocations[address] = {bytes, fd};
  return reinterpret_cast<void*>(address);
}

void unmap_device_memory(void* pointer) {
  const Allocation allocation = gpu.allocations.extract(number(pointer)).mapped();
  munmap(real(number(pointer)), allocation.bytes);
  close(allocation.fd);
}

}  // namespace

cudaError_t pdxfer::cuda::launch_copy(const Launch& given, uint32_t blocks, uint32_t block_threads,
                                      uint32_t unroll, cudaStream_t stream) {
  Call call;
  if (gpu.values["refuse_kernels"]) return cudaErrorNoKernelImageForDevice;
  require(blocks > 0, "a launch has no blocks");
  ++gpu.values["launches"];
  gpu.values["blocks"] = blocks;
  gpu.values["block_threads"] = block_threads;
  auto launch = std::make_shared<Launch>(given);
  launch->tiles -= gpu.values["drop_last_tile"];
  for (Task& task : std::span(launch->tasks, launch->task_count)) {
    task.src = for_kernel(task.src);
    task.dst = for_kernel(task.dst);
  }
  for (Shape& shape : std::span(launch->shapes, launch->shape_count)) {
    ++gpu.values["width_" + std::to_string(shape.width)];
    for (Side* side : {&shape.src, &shape.dst}) {
      if (side->ids) side->ids = real(for_kernel(number(side->ids)));
    }
  }
  const auto run = unroll == 1   ? run_grid<1>
                   : unroll == 2 ? run_grid<2>
                   : unroll == 4 ? run_grid<4>
                                 : run_grid<8>;
  return call.enqueue(stream, [=] { return run(*launch, blocks * block_threads / kWarp), true; });
}

#pragma GCC visibility push(default)
extern "C" {

int64_t fake_get(const char* name) {
  const std::lock_guard lock(gpu.mutex);
  if (name == std::string("calls")) return calls;
  return name == std::string("pinned") ? gpu.pinned.size() : gpu.values[name];
}

void fake_set(const char* name, int64_t value) {
  const std::lock_guard lock(gpu.mutex);
  gpu.values[name] = value;
}

// A slow kernel: it ends only after the stream has been looked at this often.
cudaError_t fake_delay(cudaStream_t stream, int looks) {
  return Call().enqueue(stream, [looks]() mutable { return !looks--; });
}

const char* cudaGetErrorString(cudaError_t error) {
  static thread_local std::string text;
  return (text = "fake error " + std::to_string(error)).c_str();
}

CUresult cuCtxGetCurrent(CUcontext* current) { return ++calls, *current = context, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext current) { return ++calls, context = current, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* primary, CUdevice) {
  return *primary = reinterpret_cast<CUcontext>(&gpu), CUDA_SUCCESS;
}
cudaError_t cudaSetDevice(int device) {
  ++calls;
  return device ? cudaErrorInvalidDevice : cudaError_t(cuDevicePrimaryCtxRetain(&context, 0));
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return ++calls, std::swap(*mode, capture_mode), cudaSuccess;
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return CUresult(
      cudaThreadExchangeStreamCaptureMode(reinterpret_cast<cudaStreamCaptureMode*>(mode)));
}
cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int) {
  return std::snprintf(text, size, "0000:1B:00.0"), cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) {
  const Call call;
  if (name == cudaDevAttrGPUDirectRDMAFlushWritesOptions) {
    return *value = !gpu.values["cannot_flush"], cudaSuccess;
  }
  return *value = cudaGPUDirectRDMAWritesOrderingNone, cudaSuccess;
}
cudaError_t cudaDeviceFlushGPUDirectRDMAWrites(cudaFlushGPUDirectRDMAWritesTarget,
                                               cudaFlushGPUDirectRDMAWritesScope) {
  return Call(), ++gpu.values["flushes"], cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  return *lowest = 0, *highest = -5, cudaSuccess;
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  const Call call;
  require(flags == cudaStreamNonBlocking, "a stream would wait for the default stream");
  return *stream = &gpu.streams.emplace_back(), cudaSuccess;
}
cudaError_t cudaStreamDestroy(cudaStream_t) { return Call(), cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return Call().wait_until([&] { return queue(stream).steps.empty(); }), cudaSuccess;
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  Call call;
  return call.enqueue(stream, [fired = event->fired] { return *fired; });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return Call(), *event = new CUevent_st, cudaSuccess;
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return Call(), delete event, cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  Call call;
  event->fired = std::make_shared<bool>(false);
  return call.enqueue(stream, [fired = event->fired] { return *fired = true; });
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  Call call;
  call.disturb_captures();
  ++gpu.values["polls"];
  if (gpu.random() % 4 == 0) call.advance();
  return *event->fired ? cudaSuccess : cudaErrorNotReady;
}
CUresult cuEventQuery(CUevent event) { return CUresult(cudaEventQuery(event)); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Call call;
  return call.wait_until([fired = event->fired] { return *fired; }), cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  const Call call;
  if (gpu.values["full"]) return cudaErrorMemoryAllocation;
  const int fd = memfd_create("fake-gpu", MFD_CLOEXEC);
  require(!ftruncate(fd, bytes), "no memory");
  return *pointer = map_device_memory(fd, bytes), cudaSuccess;
}
cudaError_t cudaFree(void* pointer) {
  const Call call;
  ++gpu.values["device_syncs"];
  return unmap_device_memory(pointer), cudaSuccess;
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* bytes, CUdeviceptr address) {
  const Call call;
  const auto found = allocation_at(address);
  if (found == gpu.allocations.end()) return CUDA_ERROR_NOT_FOUND;
  return *base = found->first, *bytes = found->second.bytes, CUDA_SUCCESS;
}
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* packed, void* base) {
  const Call call;
  const Allocation& allocation = gpu.allocations.at(number(base));
  const IpcHandle handle{getpid(), allocation.fd, allocation.bytes};
  return *packed = {}, std::memcpy(packed, &handle, sizeof handle), cudaSuccess;
}
cudaError_t cudaIpcOpenMemHandle(void** base, cudaIpcMemHandle_t packed, unsigned) {
  const Call call;
  IpcHandle handle;
  std::memcpy(&handle, &packed, sizeof handle);
  if (handle.pid == getpid()) return cudaErrorDeviceUninitialized;
  const auto path = "/proc/" + std::to_string(handle.pid) + "/fd/" + std::to_string(handle.fd);
  const int fd = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (fd < 0) return cudaErrorInvalidResourceHandle;
  ++gpu.values["peer_mappings"];
  // Some hosts claim peer access, and lose what is written through it.
  const int sharing = gpu.values["lose_peer_writes"] ? MAP_PRIVATE : MAP_SHARED;
  return *base = map_device_memory(fd, handle.bytes, sharing), cudaSuccess;
}
cudaError_t cudaIpcCloseMemHandle(void* base) {
  return Call(), --gpu.values["peer_mappings"], unmap_device_memory(base), cudaSuccess;
}

cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned) {
  const Call call;
  const auto next = gpu.pinned.lower_bound(number(pointer));
  if (pinned_at(number(pointer)) != gpu.pinned.end() ||
      (next != gpu.pinned.end() && next->first < number(pointer) + bytes)) {
    return cudaErrorHostMemoryAlreadyRegistered;
  }
  return gpu.pinned[number(pointer)] = bytes, cudaSuccess;
}
cudaError_t cudaHostUnregister(void* pointer) {
  const Call call;
  return require(gpu.pinned.erase(number(pointer)), "that memory is not pinned"), cudaSuccess;
}
cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  return cudaHostRegister(*pointer = std::malloc(bytes), bytes, 0);
}
cudaError_t cudaFreeHost(void* pointer) {
  return cudaHostUnregister(pointer), std::free(pointer), cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* pointer) {
  const Call call;
  *found = {};
  if (is_on_device(number(pointer))) {
    found->type = cudaMemoryTypeDevice;
  } else if (const auto piece = pinned_at(number(pointer)); piece != gpu.pinned.end()) {
    const bool odd = gpu.values["scatter_aliases"] && piece->first >> 30 & 1;
    found->type = cudaMemoryTypeHost;
    found->devicePointer = reinterpret_cast<void*>(number(pointer) | kAlias | odd * kOddAlias);
  }
  return cudaSuccess;
}
CUresult cuPointerGetAttribute(void* kind, CUpointer_attribute, CUdeviceptr address) {
  if (!(address & kDevice)) return CUDA_ERROR_INVALID_VALUE;
  return *static_cast<unsigned*>(kind) = CU_MEMORYTYPE_DEVICE, CUDA_SUCCESS;
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  Call call;
  bool pageable = false;
  for (const uint64_t address : {number(dst), number(src)}) {
    require(!(address & kAlias), "the copy engine was given an alias");
    if (is_on_device(address)) continue;
    const auto piece = pinned_at(address);
    if (piece != pinned_at(address + bytes - 1)) return cudaErrorInvalidValue;
    pageable |= piece == gpu.pinned.end();
  }
  ++gpu.values["copies"];
  call.enqueue(stream, [=] { return std::memcpy(real(number(dst)), real(number(src)), bytes); });
  if (pageable) call.wait_until([&] { return queue(stream).steps.empty(); });
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  const std::map<std::string, void*> functions{
      {"cuCtxGetCurrent", reinterpret_cast<void*>(cuCtxGetCurrent)},
      {"cuCtxSetCurrent", reinterpret_cast<void*>(cuCtxSetCurrent)},
      {"cuMemGetAddressRange", reinterpret_cast<void*>(cuMemGetAddressRange)},
  };
  return *function = functions.at(name), cudaSuccess;
}

}  // extern "C"
#pragma GCC visibility pop
