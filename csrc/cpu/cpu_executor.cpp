#include "cpu/cpu_executor.h"

#include <array>
#include <stdexcept>
#include <utility>

#include "row_sum.h"

namespace pdxfer {
namespace {

constexpr int64_t kJobBytes = 256 << 10;
// Runs that are shorter than this cost more for each byte.
constexpr int64_t kShortestCutRun = 8 << 10;
// Less than this is copied before a helper has woken.
constexpr int64_t kSharedFromBytes = 1 << 20;

const SimdLevel& find_level(const std::string& name) {
  for (const SimdLevel& level : simd_levels()) {
    if (name.empty() || name == level.name) return level;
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

void cut_into_chunks(const CopyPlan& plan, std::vector<CopyPlan>& jobs) {
  const int64_t rows = rows_in_chunk(plan.tensors.front());
  for (int64_t at = plan.start; at < plan.end; at += rows) {
    jobs.push_back(plan.part(0, at, std::min(at + rows, plan.end)));
  }
}

// Passes on what `walk` visits as lists of runs, in which a prefetcher can look ahead.
template <class Walk, class Take>
void in_lists(Walk&& walk, Take&& take) {
  std::array<Run, 512> runs;
  size_t count = 0;
  walk([&](const Run& run) {
    runs[count++] = run;
    if (count == runs.size()) take(std::span(runs.data(), std::exchange(count, 0)));
  });
  if (count) take(std::span(runs.data(), count));
}

}  // namespace

CpuExecutor::CpuExecutor(int threads, const std::string& simd)
    : level_(find_level(simd)), threads_(std::max(threads, 1) - 1) {}

Executor::Ticket CpuExecutor::submit(std::span<const CopyPlan> plans, Reuse reuse) {
  run(plans, reuse);
  return ++tickets_;
}

void CpuExecutor::run(std::span<const CopyPlan> plans, std::optional<Reuse> reuse) {
  int64_t bytes = 0;
  for (const CopyPlan& plan : plans) bytes += plan.bytes();
  const bool is_shared = bytes >= kSharedFromBytes;

  std::vector<CopyPlan> jobs;
  for (const CopyPlan& plan : plans) {
    if (plan.sum.result) {
      cut_into_chunks(plan, jobs);
    } else if (is_shared) {
      cut_into_jobs(plan, jobs);
    } else {
      jobs.push_back(plan);
    }
  }
  std::vector<Digest> digests(jobs.size());
  const auto run_job = [&](size_t index) {
    if (jobs[index].sum.result) {
      digests[index] = sum_chunk(jobs[index], reuse);
    } else if (reuse) {
      copy(jobs[index], *reuse);
    }
  };
  if (is_shared) {
    threads_.run(jobs.size(), run_job);
  } else {
    for (size_t index = 0; index < jobs.size(); ++index) run_job(index);
  }

  // The chunks of one plan are neighbours in the list.
  for (size_t first = 0, end = 0; first < jobs.size(); first = end) {
    uint64_t* result = jobs[first].sum.result;
    while (end < jobs.size() && jobs[end].sum.result == result) ++end;
    if (result) *result = sum_of_chunks({&digests[first], end - first});
  }
}

void CpuExecutor::copy(const CopyPlan& job, Reuse reuse) const {
  in_lists([&](auto&& visit) { for_each_run(job, visit); },
           [&](std::span<const Run> runs) { level_.copy(runs, reuse, nullptr); });
}

Digest CpuExecutor::sum_chunk(const CopyPlan& job, std::optional<Reuse> reuse) const {
  Checksum checksum(level_.add_stripes);
  in_lists([&](auto&& visit) { for_each_summed_run(job, visit); },
           [&](std::span<const Run> runs) {
             reuse ? level_.copy(runs, *reuse, &checksum) : sum_runs(runs, checksum);
           });
  return checksum.finish();
}

}  // namespace pdxfer
