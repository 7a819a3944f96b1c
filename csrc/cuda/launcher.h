// Puts plans on a stream, as kernels, as copies of the copy engine, or as both.
#pragma once

#include <mutex>

#include "cuda/id_ring.h"
#include "cuda/kernel.h"
#include "cuda/slabs.h"

namespace pdxfer::cuda {

enum class Backend { automatic, kernel, direct, staged };

// Zeros stand for the defaults.
struct Options {
  Backend backend = Backend::automatic;
  uint32_t unroll = 0;
  uint32_t block_quota = 0;
  uint32_t block_threads = 0;
  bool ids_on_host = false;  // if the caller knows, which saves asking CUDA
};

class Launcher {
 public:
  // The device must be current, here and in `enqueue`. Each of the two staging buffers has
  // `staging_bytes`, and is allocated when it is first needed.
  Launcher(int device, int64_t staging_bytes) : device_(device), staging_bytes_(staging_bytes) {}
  ~Launcher();

  // Waits only if IdRing::kSlots earlier launches are unfinished, or for pageable memory. The plans
  // must not depend on each other. Several threads may call it at once.
  void enqueue(std::span<const CopyPlan> plans, cudaStream_t stream, Options options);

 private:
  struct Stage {
    DeviceBytes buffer;
    Event filled = make_event(), drained = make_event();
  };

  bool ids_on_device(const BlockTable& table) const;
  void add_plan(const CopyPlan& plan, Backend backend);
  void add_kernels(const CopyPlan& plan, bool host);
  bool carry_ids(BlockTable& table, int64_t start, int64_t end);
  void launch();
  void add_staged(const CopyPlan& plan);
  void stage_slab(const CopyPlan& pages, const Slab& slab);
  bool has_stages();

  const int device_;
  const int64_t staging_bytes_;
  std::mutex mutex_;
  IdRing ids_;
  Stream drain_stream_ = make_stream();
  Stage stages_[2];
  size_t turn_ = 0;

  // Of the call in progress.
  cudaStream_t stream_ = nullptr;
  Options options_;
  Launch launch_{};
  bool launch_touches_host_ = false;
};

}  // namespace pdxfer::cuda
