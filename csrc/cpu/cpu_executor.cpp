#include "cpu/cpu_executor.h"

#include <array>
#include <stdexcept>

namespace pdxfer {
namespace {

constexpr int64_t kJobBytes = 256 << 10;
// Runs that are shorter than this cost more for each byte.
constexpr int64_t kShortestCutRun = 8 << 10;
// Less than this is copied before a helper has woken.
constexpr int64_t kSharedFromBytes = 1 << 20;

CopyRuns find_level(const std::string& name) {
  for (const SimdLevel& level : simd_levels()) {
    if (name.empty() || name == level.name) return level.copy;
  }
  throw std::invalid_argument("this processor has no SIMD level named " + name);
}

// Cuts between blocks, so that runs stay whole. A block that is larger than a job, as a state is,
// is cut too, or one thread would still be copying it long after the others had finished.
void cut_into_jobs(const CopyPlan& plan, std::vector<CopyPlan>& jobs) {
  const int64_t block = std::min(plan.src.block_size, plan.dst.block_size);
  for (size_t index = 0; index < plan.tensors.size(); ++index) {
    const TensorCopy& tensor = plan.tensors[index];
    const int64_t rows = std::max<int64_t>(kJobBytes / tensor.token_bytes(), 1);
    const int64_t within = std::max(rows, kShortestCutRun / tensor.row_bytes);
    const int64_t blocks = block * std::max<int64_t>(rows / block, 1);
    for (int64_t at = plan.start, end; at < plan.end; at = end) {
      end = std::min(at - at % block + blocks, plan.end);
      if (rows < block && end - at >= 2 * within) end = at + within;
      jobs.push_back(plan.part(index, at, end));
    }
  }
}

}  // namespace

CpuExecutor::CpuExecutor(int threads, const std::string& simd)
    : copy_runs_(find_level(simd)), threads_(std::max(threads, 1) - 1) {}

Executor::Ticket CpuExecutor::submit(std::span<const CopyPlan> plans, Reuse reuse) {
  int64_t bytes = 0;
  for (const CopyPlan& plan : plans) bytes += plan.bytes();
  if (bytes < kSharedFromBytes) {
    for (const CopyPlan& plan : plans) copy(plan, reuse);
  } else {
    std::vector<CopyPlan> jobs;
    for (const CopyPlan& plan : plans) cut_into_jobs(plan, jobs);
    threads_.run(jobs.size(), [&](size_t index) { copy(jobs[index], reuse); });
  }
  return ++tickets_;
}

void CpuExecutor::copy(const CopyPlan& plan, Reuse reuse) const {
  std::array<Run, 512> runs;
  size_t count = 0;
  for_each_run(plan, [&](const Run& run) {
    runs[count++] = run;
    if (count == runs.size()) {
      copy_runs_(runs, reuse);
      count = 0;
    }
  });
  copy_runs_({runs.data(), count}, reuse);
}

}  // namespace pdxfer
