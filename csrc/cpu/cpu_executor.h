// Executes plans whose two sides are in host memory.
#pragma once

#include <optional>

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
  bool can_sum() const override { return true; }
  void sum(std::span<const CopyPlan> plans) override { run(plans, std::nullopt); }

 private:
  // Where `reuse` is empty, the rows are only summed.
  void run(std::span<const CopyPlan> plans, std::optional<Reuse> reuse);
  void copy(const CopyPlan& job, Reuse reuse) const;
  Digest sum_chunk(const CopyPlan& job, std::optional<Reuse> reuse) const;

  const SimdLevel& level_;
  CopyThreads threads_;
  std::atomic<Ticket> tickets_ = 0;
};

}  // namespace pdxfer
