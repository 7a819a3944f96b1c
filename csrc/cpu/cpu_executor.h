// Executes plans whose two sides are in host memory.
#pragma once

#include "cpu/copy_threads.h"
#include "cpu/simd.h"

namespace pdxfer {

class CpuExecutor final : public Executor {
 public:
  // `threads` counts the caller. An empty `simd` picks the best level.
  explicit CpuExecutor(int threads, const std::string& simd = "");

  // Returns when the copies are complete. Several threads may call it at once.
  Ticket submit(std::span<const CopyPlan> plans, Reuse reuse) override;
  Ticket finished() override { return tickets_; }
  bool has_fired(uint64_t) override { return true; }

 private:
  void copy(const CopyPlan& plan, Reuse reuse) const;

  CopyRuns copy_runs_;
  CopyThreads threads_;
  std::atomic<Ticket> tickets_ = 0;
};

}  // namespace pdxfer
