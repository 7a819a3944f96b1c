#include "cuda/launcher.h"

#include "cuda/launch.h"
#include "cuda/pinning.h"

namespace pdxfer::cuda {
namespace {

constexpr uint32_t kDefaultUnroll = 4;
// As many threads as 2 and 16 SMs can run of this kernel. The model computes on the others.
constexpr uint32_t kHostThreads = 2 * kMostBlockThreads, kDeviceThreads = 16 * kMostBlockThreads;
// Runs that take longer to move than a cudaMemcpyAsync takes to issue.
constexpr int64_t kDirectFromHostBytes = 256 << 10, kDirectFromDeviceBytes = 4 << 20;
constexpr int64_t kStagedFromBytes = 64 << 10;
constexpr int64_t kStagedPages = 64;
// Two tables of 8-byte ids fit one slot, also when the first and last blocks are partial.
constexpr int64_t kBlocksPerLaunch = IdRing::kSlotBytes / 16 - 1;

// Judges by the start of the narrowest tensor, since counting all runs would cost more than a
// launch.
bool has_long_runs(const CopyPlan& plan, int64_t bytes) {
  const auto narrowest = std::ranges::min_element(plan.tensors, {}, &TensorCopy::token_bytes);
  const auto tokens_in = [&](int64_t sample) { return sample / narrowest->token_bytes() + 1; };
  // The short sample turns down short runs cheaply.
  for (int64_t wanted : {int64_t(4 << 10), bytes}) {
    const int64_t end = std::min(plan.end, plan.start + tokens_in(4 * wanted));
    // A sample of whole blocks, because part of a head-major block has short runs.
    const int64_t block = std::min(plan.src.block_size, plan.dst.block_size);
    const CopyPlan sample = plan.part(narrowest - plan.tensors.begin(), plan.start,
                                      std::min(plan.end, (end + block - 1) / block * block));
    int64_t runs = 0;
    for_each_run(sample, [&](const Run&) { ++runs; });
    if (sample.bytes() < runs * wanted) return false;
  }
  return true;
}

}  // namespace

Launcher::~Launcher() { cudaStreamSynchronize(drain_stream_.get()); }

void Launcher::enqueue(std::span<const CopyPlan> plans, cudaStream_t stream, Options options) {
  if (options.unroll > 8 || std::popcount(options.unroll) > 1) {
    throw std::invalid_argument("unroll must be 1, 2, 4 or 8");
  }
  if (options.block_threads % kWarp || options.block_threads > kMostBlockThreads) {
    throw std::invalid_argument("block_threads must be a multiple of 32, up to 1024");
  }
  const std::lock_guard lock(mutex_);
  stream_ = stream;
  options_ = options;
  try {
    for (const CopyPlan& plan : plans) {
      if (plan.bytes()) add_plan(plan, options.backend);
    }
    launch();
    ids_.release(stream);
  } catch (...) {
    // The caller may free its memory at once, so nothing stays in flight.
    launch_ = {};
    cudaStreamSynchronize(stream);
    cudaStreamSynchronize(drain_stream_.get());
    ids_.release(stream);
    throw;
  }
}

bool Launcher::ids_on_device(const BlockTable& table) const {
  if (!table.ids || options_.ids_on_host) return false;
  return !locate(device_, reinterpret_cast<uint64_t>(table.ids)).host;
}

void Launcher::add_plan(const CopyPlan& plan, Backend backend) {
  std::vector<TensorCopy> aliased(plan.tensors.begin(), plan.tensors.end());
  bool host = false, pageable = false, device_to_host = true;
  for (TensorCopy& tensor : aliased) {
    const Place src = locate(device_, tensor.src.address),
                dst = locate(device_, tensor.dst.address);
    tensor.src.address = src.alias;
    tensor.dst.address = dst.alias;
    host |= src.host || dst.host;
    pageable |= !src.alias || !dst.alias;
    device_to_host &= !src.host && dst.host;
  }
  if (pageable && backend == Backend::kernel) {
    throw std::invalid_argument("a kernel cannot reach host memory that is not pinned");
  }
  const bool can_walk = !ids_on_device(plan.src) && !ids_on_device(plan.dst);
  if (backend == Backend::staged && device_to_host && can_walk) return add_staged(plan);

  const int64_t long_run = host ? kDirectFromHostBytes : kDirectFromDeviceBytes;
  if (pageable || backend == Backend::direct ||
      (backend != Backend::kernel && can_walk && has_long_runs(plan, long_run))) {
    if (!can_walk) throw std::invalid_argument("direct copies need their block ids on the host");
    for_each_run(plan, [&](const Run& run) { copy_async(run, stream_); });
  } else {
    add_kernels({aliased, plan.src, plan.dst, plan.start, plan.end}, host);
  }
}

void Launcher::add_kernels(const CopyPlan& plan, bool host) {
  const bool carry_src = plan.src.ids && !ids_on_device(plan.src);
  const bool carry_dst = plan.dst.ids && !ids_on_device(plan.dst);
  int64_t step = std::max<int64_t>(
      kMostRows / std::ranges::max(plan.tensors, {}, &TensorCopy::heads).heads, 1);
  if (carry_src) step = std::min(step, kBlocksPerLaunch * plan.src.block_size);
  if (carry_dst) step = std::min(step, kBlocksPerLaunch * plan.dst.block_size);

  for (int64_t start = plan.start; start < plan.end;) {
    CopyPlan piece{plan.tensors, plan.src, plan.dst, start, std::min(start + step, plan.end)};
    if ((carry_src && !carry_ids(piece.src, start, piece.end)) ||
        (carry_dst && !carry_ids(piece.dst, start, piece.end))) {
      launch();
      ids_.release(stream_);
      continue;
    }
    for (const TensorCopy& tensor : piece.tensors) {
      while (!add_task(launch_, piece, tensor)) launch();
      launch_touches_host_ |= host;
    }
    start = piece.end;
  }
}

// Points the table at the GPU's copy of the ids that these tokens need. False if they do not fit.
bool Launcher::carry_ids(BlockTable& table, int64_t start, int64_t end) {
  const BlockSpan used(table, start, end);
  table.ids = ids_.add(id_address(table, used.first_index), used.blocks * id_bytes(table));
  table.first_token += used.first_index * table.block_size;
  return table.ids;
}

void Launcher::launch() {
  if (!launch_.task_count) return;
  const uint32_t threads = options_.block_threads ? options_.block_threads : kMostBlockThreads;
  const uint32_t usual = std::exchange(launch_touches_host_, false) ? kHostThreads : kDeviceThreads;
  const uint32_t warps = threads / kWarp;
  const uint32_t blocks = std::min(options_.block_quota ? options_.block_quota : usual / threads,
                                   (launch_.tiles + warps - 1) / warps);
  const uint32_t unroll = options_.unroll ? options_.unroll : kDefaultUnroll;
  ids_.upload(stream_);
  check(launch_copy(launch_, blocks, threads, unroll, stream_), "launch the copy kernel");
  launch_.shape_count = launch_.task_count = launch_.tiles = 0;
}

// Whole pages of large slabs without gaps are staged. The rest goes the usual way.
void Launcher::add_staged(const CopyPlan& plan) {
  const int64_t page = plan.dst.block_size, origin = plan.dst.first_token;
  const int64_t first = std::min(origin + (plan.start - origin + page - 1) / page * page, plan.end);
  const int64_t last = std::max(origin + (plan.end - origin) / page * page, first);
  const auto add_rest = [&](std::span<const TensorCopy> tensors, int64_t start, int64_t end) {
    const CopyPlan rest{tensors, plan.src, plan.dst, start, end};
    if (rest.bytes()) add_plan(rest, Backend::automatic);
  };
  std::vector<TensorCopy> unstaged;
  for (const Slab& slab : find_slabs(plan)) {
    if (slab.written == slab.extent && slab.extent >= kStagedFromBytes &&
        slab.extent <= staging_bytes_ && has_stages()) {
      stage_slab({{}, plan.src, plan.dst, first, last}, slab);
    } else {
      unstaged.insert(unstaged.end(), slab.tensors.begin(), slab.tensors.end());
    }
  }
  add_rest(unstaged, first, last);
  add_rest(plan.tensors, plan.start, first);
  add_rest(plan.tensors, last, plan.end);
  for (const Stage& stage : stages_) make_wait(stream_, stage.drained);
}

// The kernel fills one buffer in the host's layout while the copy engine drains the other.
void Launcher::stage_slab(const CopyPlan& pages, const Slab& slab) {
  const int64_t page = pages.dst.block_size;
  const int64_t step = page * std::min(kStagedPages, staging_bytes_ / slab.extent);
  for (int64_t start = pages.start; start < pages.end; start += step) {
    const int64_t end = std::min(start + step, pages.end);
    const Stage& stage = stages_[turn_++ % 2];
    const uint64_t buffer = reinterpret_cast<uint64_t>(stage.buffer.get());
    std::vector<TensorCopy> gathered = slab.tensors;
    for (TensorCopy& tensor : gathered) {
      tensor.dst.address += buffer - slab.address;
      tensor.dst.block_stride = slab.extent;
    }
    const BlockTable in_order{nullptr, page, start};
    make_wait(stream_, stage.drained);
    add_kernels({gathered, pages.src, in_order, start, end}, false);
    launch();
    record(stage.filled, stream_);

    // With a page as one token of one row, the planner merges the adjacent pages.
    const TensorCopy whole{
        {buffer, slab.extent, 0, 0}, {slab.address, slab.block_stride, 0, 0}, 1, slab.extent};
    const BlockSpan used(pages.dst, start, end);
    const CopyPlan drain{{&whole, 1},
                         {nullptr, 1, used.first_index},
                         {pages.dst.ids, 1, 0, pages.dst.narrow},
                         used.first_index,
                         used.first_index + used.blocks};
    make_wait(drain_stream_.get(), stage.filled);
    for_each_run(drain, [&](const Run& run) { copy_async(run, drain_stream_.get()); });
    record(stage.drained, drain_stream_.get());
  }
}

// An engine may have taken all of the GPU's memory.
bool Launcher::has_stages() {
  for (Stage& stage : stages_) {
    if (!stage.buffer) stage.buffer = try_allocate(staging_bytes_);
  }
  return stages_[0].buffer && stages_[1].buffer;
}

}  // namespace pdxfer::cuda
