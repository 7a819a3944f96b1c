#include "cuda/cuda_executor.h"

namespace pdxfer::cuda {
namespace {

template <class Thing>
Thing reuse_or(std::vector<Thing>& spare, auto make) {
  if (spare.empty()) return make();
  Thing thing = std::move(spare.back());
  spare.pop_back();
  return thing;
}

}  // namespace

CudaExecutor::CudaExecutor(int device, int64_t staging_bytes) : device_(device) {
  const DeviceScope scope(device_);
  int ordering;
  check(cudaDeviceGetAttribute(&ordering, cudaDevAttrGPUDirectRDMAWritesOrdering, device_),
        "read the device's attributes");
  needs_flush_ = ordering < cudaGPUDirectRDMAWritesOrderingOwner;
  state_ = std::make_unique<State>(staging_bytes);
}

CudaExecutor::~CudaExecutor() {
  clean_up_on(device_, [&] {
    cudaStreamSynchronize(state_->stream.get());
    state_.reset();
  });
}

Executor::Ticket CudaExecutor::submit(std::span<const CopyPlan> plans, Reuse) {
  const DeviceScope scope(device_);
  state_->launcher.enqueue(plans, state_->stream.get(), {});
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

void CudaExecutor::adopt_thread() {
  check(cudaSetDevice(device_), "select the device");
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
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
