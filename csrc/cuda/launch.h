// The launch arithmetic: from a plan's tensors to the kernel's shapes and pointer table.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "cuda/kernel.h"
#include "plan.h"

namespace pdxfer::cuda {

// The kernel counts rows, tokens and units in 31 bits, and addresses in 64.
constexpr int64_t kMostRows = 1 << 29;
constexpr int64_t kMostRowBytes = 1 << 30;

// The part of a block table that holds some tokens.
struct BlockSpan {
  int64_t first_index, blocks, first_position;

  BlockSpan(const BlockTable& table, int64_t start, int64_t end)
      : first_index((start - table.first_token) / table.block_size),
        blocks((end - 1 - table.first_token) / table.block_size - first_index + 1),
        first_position((start - table.first_token) % table.block_size) {}
};

inline int64_t id_bytes(const BlockTable& table) { return table.narrow ? 4 : 8; }

inline const char* id_address(const BlockTable& table, int64_t index) {
  return static_cast<const char*>(table.ids) + index * id_bytes(table);
}

// Heads that are adjacent on both sides make one longer row.
inline TensorCopy join_heads(TensorCopy tensor) {
  constexpr int64_t kMostJoinedBytes = 32 << 10;  // a row is never shared between warps
  if (tensor.heads == 1 ||
      (tensor.src.head_stride == tensor.row_bytes && tensor.dst.head_stride == tensor.row_bytes &&
       tensor.token_bytes() <= kMostJoinedBytes)) {
    tensor.row_bytes = tensor.token_bytes();
    tensor.heads = 1;
    tensor.src.head_stride = tensor.dst.head_stride = 0;
  }
  return tensor;
}

// The widest access, up to 16 bytes, to which every row of a plan's tensor is aligned.
inline uint32_t access_width(const CopyPlan& plan, const TensorCopy& given) {
  const auto bits_of = [](const View& view, const BlockTable& table) {
    return view.address | view.block_stride | view.head_stride |
           (table.block_size > 1 ? view.token_stride : 0);
  };
  const TensorCopy tensor = join_heads(given);
  const uint64_t bits = bits_of(tensor.src, plan.src) | bits_of(tensor.dst, plan.dst);
  return 1u << std::countr_zero(bits | tensor.row_bytes | 16);
}

// Moves `address` to the first block if the table has no ids, and into a block that is the only
// one.
inline Side make_side(const View& view, const BlockTable& table, const CopyPlan& plan,
                      uint64_t& address) {
  const BlockSpan used(table, plan.start, plan.end);
  int64_t block_size = table.block_size, position = used.first_position;
  address = view.address + (table.ids ? 0 : used.first_index * view.block_stride);
  if (used.blocks == 1) {
    address += position * view.token_stride;
    block_size = plan.end - plan.start;
    position = 0;
  }
  if (block_size > kMostRows) throw std::invalid_argument("a block has over 2^29 tokens");
  return {view.block_stride,
          view.token_stride,
          view.head_stride,
          table.ids ? id_address(table, used.first_index) : nullptr,
          Divisor::by(block_size),
          uint32_t(position),
          table.narrow};
}

// Adds a tensor of a plan that is as the GPU sees it, and has from one to kMostRows rows. Returns
// false, with nothing changed, if the launch is full.
inline bool add_task(Launch& launch, const CopyPlan& plan, const TensorCopy& given) {
  constexpr int64_t kTileUnits = 512;
  const TensorCopy tensor = join_heads(given);
  if (tensor.row_bytes > kMostRowBytes) throw std::invalid_argument("a row has over 2^30 bytes");
  const uint32_t width = access_width(plan, given);
  const int64_t tokens = plan.end - plan.start, row_units = tensor.row_bytes / width;
  // Rows go in the destination's order, so that short ones coalesce.
  const bool head_major = tensor.dst.head_stride > tensor.dst.token_stride;
  const int64_t group = head_major ? std::min(plan.dst.block_size, tokens) : 1;
  const int64_t rows = (tokens + group - 1) / group * group * tensor.heads;
  const int64_t tile_rows = std::clamp<int64_t>(kTileUnits / row_units, 1, kWarp);
  const int64_t tiles = launch.tiles + (rows + tile_rows - 1) / tile_rows;

  Task task{0, 0, launch.tiles, 0};
  const Shape shape{make_side(tensor.src, plan.src, plan, task.src),
                    make_side(tensor.dst, plan.dst, plan, task.dst),
                    Divisor::by(row_units),
                    Divisor::by(group),
                    Divisor::by(tensor.heads),
                    uint32_t(tokens),
                    width,
                    uint32_t(tile_rows)};
  task.shape = std::find(launch.shapes, launch.shapes + launch.shape_count, shape) - launch.shapes;
  if (task.shape == Launch::kMostShapes || launch.task_count == Launch::kMostTasks ||
      tiles > INT32_MAX) {
    return false;
  }
  if (task.shape == launch.shape_count) launch.shapes[launch.shape_count++] = shape;
  launch.tasks[launch.task_count++] = task;
  launch.tiles = tiles;
  return true;
}

}  // namespace pdxfer::cuda
