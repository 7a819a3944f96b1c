// Executes plans with one GPU. No call waits for the whole device; only the destructor may.
#pragma once

#include <deque>

#include "cuda/launcher.h"
#include "executor.h"

namespace pdxfer::cuda {

// Every call may come from any thread. All but adopt_thread leave its current device as it was.
class CudaExecutor final : public Executor {
 public:
  CudaExecutor(int device, int64_t staging_bytes);
  ~CudaExecutor() override;

  Ticket submit(std::span<const CopyPlan> plans, Reuse) override;
  Ticket finished() override;
  bool has_fired(uint64_t event) override;
  void adopt_thread() override;
  void admit_remote_writes() override;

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
    explicit State(int64_t staging_bytes) : launcher(staging_bytes) {}

    Launcher launcher;
    Stream stream = make_stream();
    std::deque<Event> unfinished;  // one for each ticket after `finished`
    std::vector<Event> spare_events;
    std::vector<Queue> spare_queues;
    Ticket finished = 0;
  };

  const int device_;
  bool needs_flush_;
  std::mutex mutex_;  // never held across a wait
  std::unique_ptr<State> state_;
};

}  // namespace pdxfer::cuda
