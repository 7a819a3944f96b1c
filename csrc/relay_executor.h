// Hands plans to a Python thread, which copies with torch where the CUDA kernels cannot be used.
// The transfer engine never waits for the GIL here.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "executor.h"

namespace pdxfer {

// A plan that owns its arrays, in the form that tensor indexing takes.
struct IndexedPlan {
  std::vector<TensorCopy> tensors;
  std::vector<int64_t> indices;  // for each token: source block, position, destination's two

  explicit IndexedPlan(const CopyPlan& plan) : tensors(plan.tensors.begin(), plan.tensors.end()) {
    for (int64_t token = plan.start; token < plan.end; ++token) {
      for (const BlockTable* table : {&plan.src, &plan.dst}) {
        const detail::Cursor at(*table, token);
        indices.insert(indices.end(), {table->id(at.index), at.offset});
      }
    }
  }
};

class RelayExecutor final : public Executor {
 public:
  using Batch = std::vector<IndexedPlan>;

  // The addresses of the driver's cuCtxSetCurrent, cuEventQuery and
  // cuThreadExchangeStreamCaptureMode, and the GPU's context.
  RelayExecutor(uint64_t set_context, uint64_t query_event, uint64_t exchange_capture_mode,
                uint64_t context)
      : set_context_(reinterpret_cast<DriverCall>(set_context)),
        query_event_(reinterpret_cast<DriverCall>(query_event)),
        exchange_capture_mode_(reinterpret_cast<int (*)(int*)>(exchange_capture_mode)),
        context_(context) {}

  bool is_asynchronous() const override { return true; }

  Ticket submit(std::span<const CopyPlan> plans, Reuse) override {
    Batch batch(plans.begin(), plans.end());
    const std::lock_guard lock(mutex_);
    if (closed_) throw std::runtime_error("the copier is closed");
    if (!failure_.empty()) throw std::runtime_error(failure_);
    waiting_.push_back(std::move(batch));
    changed_.notify_one();
    return ++submitted_;
  }

  Ticket finished() override {
    const std::lock_guard lock(mutex_);
    if (!failure_.empty()) throw std::runtime_error(failure_);
    return finished_;
  }

  bool has_fired(uint64_t event) override {
    constexpr int kNotReady = 600, kRelaxed = 2;
    set_context_(context_);
    // In the default mode, asking would ruin a graph that another thread is capturing.
    int capture_mode = kRelaxed;
    exchange_capture_mode_(&capture_mode);
    const int status = query_event_(event);
    exchange_capture_mode_(&capture_mode);
    if (status && status != kNotReady) {
      throw std::runtime_error("an event failed with CUDA error " + std::to_string(status));
    }
    return !status;
  }

  // Waits for the next ticket's plans. Empty once it is closed and all were taken.
  std::optional<Batch> take() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return closed_ || !waiting_.empty(); });
    if (waiting_.empty()) return {};
    Batch batch = std::move(waiting_.front());
    waiting_.pop_front();
    return batch;
  }

  // Ends the oldest ticket that was taken. After a failure nothing more runs, as on a GPU.
  void finish(const std::string& failure) {
    const std::lock_guard lock(mutex_);
    ++finished_;
    failure_ = failure;
    if (!failure_.empty()) waiting_.clear();
  }

  void close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    changed_.notify_all();
  }

 private:
  using DriverCall = int (*)(uint64_t);

  const DriverCall set_context_, query_event_;
  int (*const exchange_capture_mode_)(int*);
  const uint64_t context_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Batch> waiting_;
  Ticket submitted_ = 0, finished_ = 0;
  std::string failure_;
  bool closed_ = false;
};

}  // namespace pdxfer
