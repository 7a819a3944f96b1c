#include "cuda/cuda_executor.h"

namespace pdxfer::cuda {
namespace {

// A block of 1,024 threads takes nearly all of an SM's registers, so it would wait for one of the
// model's kernels to end. Transfers run beside the model, in blocks that take under a quarter.
constexpr uint32_t kTransferBlockThreads = 256;

int attribute(int device, cudaDeviceAttr name) {
  int value;
  check(cudaDeviceGetAttribute(&value, name, device), "read the device's attributes");
  return value;
}

template <class Thing>
Thing reuse_or(std::vector<Thing>& spare, auto make) {
  if (spare.empty()) return make();
  Thing thing = std::move(spare.back());
  spare.pop_back();
  return thing;
}

}  // namespace

CudaExecutor::CudaExecutor(int device, int64_t staging_bytes, uint32_t block_quota,
                           uint32_t block_threads)
    : device_(device),
      transfer_options_{.block_quota = block_quota,
                        .block_threads = block_threads ? block_threads : kTransferBlockThreads,
                        .ids_on_host = true} {
  const DeviceScope scope(device_);
  needs_flush_ = attribute(device_, cudaDevAttrGPUDirectRDMAWritesOrdering) <
                 cudaGPUDirectRDMAWritesOrderingOwner;
  can_flush_ = attribute(device_, cudaDevAttrGPUDirectRDMAFlushWritesOptions) &
               cudaFlushGPUDirectRDMAWritesOptionHost;
  state_ = std::make_unique<State>(device_, staging_bytes);
}

CudaExecutor::~CudaExecutor() {
  clean_up_on(device_, [&] {
    cudaStreamSynchronize(state_->stream.get());
    state_.reset();
  });
}

Executor::Ticket CudaExecutor::submit(std::span<const CopyPlan> plans, Reuse) {
  const DeviceScope scope(device_);
  state_->launcher.enqueue(plans, state_->stream.get(), transfer_options_);
  const std::lock_guard lock(mutex_);
  Event event = reuse_or(state_->spare_events, make_event);
  record(event, state_->stream.get());
  state_->unfinished.push_back(std::move(event));
  return state_->finished + state_->unfinished.size();
}

Executor::Ticket CudaExecutor::finished() {
  const std::lock_guard lock(mutex_);
  auto& unfinished = state_->unfinished;
  if (unfinished.empty()) return state_->finished;
  const DeviceScope scope(device_);
  while (!unfinished.empty() && fired(unfinished.front().get())) {
    state_->spare_events.push_back(std::move(unfinished.front()));
    unfinished.pop_front();
    ++state_->finished;
  }
  return state_->finished;
}

bool CudaExecutor::has_fired(uint64_t event) {
  const DeviceScope scope(device_);
  return fired(reinterpret_cast<cudaEvent_t>(event));
}

// A submission usually takes one slot of ids. The other half is for those that take more.
bool CudaExecutor::is_crowded() {
  const std::lock_guard lock(mutex_);
  return state_->unfinished.size() >= IdRing::kSlots / 2;
}

void CudaExecutor::admit_remote_writes() {
  if (!needs_flush_) return;
  const DeviceScope scope(device_);
  check(cudaDeviceFlushGPUDirectRDMAWrites(cudaFlushGPUDirectRDMAWritesTargetCurrentDevice,
                                           cudaFlushGPUDirectRDMAWritesToOwner),
        "flush a network card's writes");
}

void CudaExecutor::launch(const CopyPlan& plan, cudaStream_t stream, Options options) {
  const DeviceScope scope(device_);
  state_->launcher.enqueue({&plan, 1}, stream, options);
}

void CudaExecutor::run(const CopyPlan& plan, Options options) {
  const DeviceScope scope(device_);
  std::unique_lock lock(mutex_);
  Queue queue = reuse_or(state_->spare_queues, [] { return Queue{}; });
  lock.unlock();
  state_->launcher.enqueue({&plan, 1}, queue.stream.get(), options);
  record(queue.done, queue.stream.get());
  wait_for(queue.done);
  lock.lock();
  state_->spare_queues.push_back(std::move(queue));
}

}  // namespace pdxfer::cuda
