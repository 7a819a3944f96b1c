// Executes plans with one GPU. No call waits for the whole device; only the destructor may.
#pragma once

#include <deque>

#include "cuda/launcher.h"
#include "executor.h"

namespace pdxfer::cuda {

// Every call may come from any thread. All but adopt_thread leave its current device as it was.
class CudaExecutor final : public Executor {
 public:
  // The last two tune submit(), and zeros stand for the defaults.
  CudaExecutor(int device, int64_t staging_bytes, uint32_t block_quota, uint32_t block_threads);
  ~CudaExecutor() override;

  Ticket submit(std::span<const CopyPlan> plans, Reuse) override;
  Ticket finished() override;
  bool has_fired(uint64_t event) override;
  bool is_asynchronous() const override { return true; }
  bool is_crowded() override;
  void adopt_thread() override { DeviceScope::adopt_thread(device_); }
  void admit_remote_writes() override;

  // Whether kernels can be sure to see what a network card has written.
  bool takes_remote_writes() const { return !needs_flush_ || can_flush_; }

  // Starts the copies on the caller's stream.
  void launch(const CopyPlan& plan, cudaStream_t stream, Options options);

  // Copies and waits. Each caller has a stream to itself, so a load and a write-back overlap.
  void run(const CopyPlan& plan, Options options);

 private:
  struct Queue {
    Stream stream = make_stream();
    Event done = make_event();
  };

  struct State {
    State(int device, int64_t staging_bytes) : launcher(device, staging_bytes) {}

    Launcher launcher;
    Stream stream = make_stream();
    std::deque<Event> unfinished;  // one for each ticket after `finished`
    std::vector<Event> spare_events;
    std::vector<Queue> spare_queues;
    Ticket finished = 0;
  };

  const int device_;
  const Options transfer_options_;
  bool needs_flush_, can_flush_;
  std::mutex mutex_;  // never held across a wait
  std::unique_ptr<State> state_;
};

}  // namespace pdxfer::cuda
