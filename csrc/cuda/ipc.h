// Device memory that another process on this host can map.
#pragma once

#include <cstring>
#include <utility>

#include "cuda/places.h"

namespace pdxfer::cuda {

// How far an address is into its cudaMalloc, which must hold `bytes` from there on.
inline uint64_t offset_in_allocation(uint64_t address, uint64_t bytes) {
  static auto* const find = driver_function<decltype(cuMemGetAddressRange)>("cuMemGetAddressRange");
  CUdeviceptr base;
  size_t size;
  if (find(&base, &size, address) != CUDA_SUCCESS || bytes > base + size - address) {
    throw Error("The memory is not within one CUDA allocation.");
  }
  return address - base;
}

// A handle names a whole allocation, and torch cuts many tensors from one: hence the offset.
inline std::pair<std::string, uint64_t> share(int device, uint64_t address, uint64_t bytes) {
  const DeviceScope scope(device);
  const uint64_t offset = offset_in_allocation(address, bytes);
  cudaIpcMemHandle_t handle;
  check(cudaIpcGetMemHandle(&handle, reinterpret_cast<void*>(address - offset)),
        "make an IPC handle");
  return {std::string(handle.reserved, sizeof handle.reserved), offset};
}

// The first `bytes` of a peer's allocation.
class PeerMemory {
 public:
  PeerMemory(int device, const std::string& packed, uint64_t bytes) : device_(device) {
    cudaIpcMemHandle_t handle;
    if (packed.size() != sizeof handle.reserved) throw Error("An IPC handle has the wrong size.");
    std::memcpy(handle.reserved, packed.data(), packed.size());
    const DeviceScope scope(device);
    void* base;
    check(cudaIpcOpenMemHandle(&base, handle, cudaIpcMemLazyEnablePeerAccess),
          "open an IPC handle");
    Mapping mapping(static_cast<char*>(base));
    offset_in_allocation(reinterpret_cast<uint64_t>(base), bytes);
    known_.emplace(device, reinterpret_cast<uint64_t>(base), bytes);
    mapping_ = std::move(mapping);
  }

  PeerMemory(const PeerMemory&) = delete;
  ~PeerMemory() { close(); }

  uint64_t address() const { return reinterpret_cast<uint64_t>(mapping_.get()); }
  void close() {
    known_.reset();
    if (mapping_) clean_up_on(device_, [&] { mapping_.reset(); });
  }

 private:
  using Mapping = std::unique_ptr<char, Destroy<cudaIpcCloseMemHandle>>;

  const int device_;
  Mapping mapping_;
  std::optional<KnownRange> known_;
};

// An allocation of pdxfer's own. Unlike torch's, it has an IPC handle under every allocator
// setting.
class DeviceMemory {
 public:
  DeviceMemory(int device, uint64_t bytes) : device_(device) {
    const DeviceScope scope(device);
    DeviceBytes memory = try_allocate(bytes);
    if (!memory) throw NoRoom("The GPU has no " + std::to_string(bytes) + " bytes to spare.");
    known_.emplace(device, reinterpret_cast<uint64_t>(memory.get()), bytes);
    memory_ = std::move(memory);
  }

  DeviceMemory(const DeviceMemory&) = delete;
  ~DeviceMemory() { close(); }

  uint64_t address() const { return reinterpret_cast<uint64_t>(memory_.get()); }
  void close() {
    known_.reset();
    if (memory_) clean_up_on(device_, [&] { memory_.reset(); });
  }

 private:
  const int device_;
  DeviceBytes memory_;
  std::optional<KnownRange> known_;
};

}  // namespace pdxfer::cuda
