// What to copy. Every cache tensor is a strided view over block, token, head and byte, so one
// description serves every layout, and every executor.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

namespace pdxfer {

// Where one tensor's rows are. Strides are in bytes, and the address is that of the first head
// that is copied. It may belong to another process or to a device.
struct View {
  uint64_t address;
  int64_t block_stride, token_stride, head_stride;

  bool is_head_major() const { return head_stride > token_stride; }
};

// Laid out as one row of a planner.Pairing.
struct TensorCopy {
  View src, dst;
  int64_t heads, row_bytes;

  int64_t token_bytes() const { return heads * row_bytes; }
};

// Token t is at position (t - first_token) % block_size of block id((t - first_token) /
// block_size).
struct BlockTable {
  const void* ids = nullptr;  // null stands for 0, 1, 2...
  int64_t block_size = 1;
  int64_t first_token = 0;
  bool narrow = false;  // the ids are int32, not int64

  constexpr int64_t id(int64_t index) const {
    if (!ids) return index;
    return narrow ? static_cast<const int32_t*>(ids)[index]
                  : static_cast<const int64_t*>(ids)[index];
  }
};

// Asks for the checksum (row_sum.h) of the source rows of a plan that has one tensor. The rows
// count in the order of a pool with this layout and block size.
struct SumRequest {
  uint64_t* result = nullptr;  // null asks for nothing
  bool head_major = false;
  int64_t block_rows = 1;
};

// Tokens [start, end) of some tensors. A plan borrows its arrays and has been checked already.
struct CopyPlan {
  std::span<const TensorCopy> tensors;
  BlockTable src, dst;
  int64_t start = 0, end = 0;
  SumRequest sum{};

  int64_t bytes() const {
    int64_t token_bytes = 0;
    for (const TensorCopy& tensor : tensors) token_bytes += tensor.token_bytes();
    return token_bytes * (end - start);
  }

  CopyPlan part(size_t tensor, int64_t from, int64_t to) const {
    return {tensors.subspan(tensor, 1), src, dst, from, to, sum};
  }
};

// Bytes that are contiguous on both sides.
struct Run {
  uint64_t src, dst;
  int64_t bytes;
};

namespace detail {

struct Axis {
  int64_t count, src_stride, dst_stride;

  // Makes the run longer, if this axis continues it on both sides.
  void fold_into(int64_t& run) {
    if (count == 1 || (src_stride == run && dst_stride == run)) {
      run *= count;
      count = 1;
    }
  }
};

// Walks a block table without dividing at each step.
struct Cursor {
  const BlockTable& table;
  int64_t index, offset;

  Cursor(const BlockTable& blocks, int64_t token)
      : table(blocks),
        index((token - blocks.first_token) / blocks.block_size),
        offset((token - blocks.first_token) % blocks.block_size) {}

  int64_t left_in_block() const { return table.block_size - offset; }
  uint64_t address(const View& view) const {
    return view.address + table.id(index) * view.block_stride + offset * view.token_stride;
  }
  void advance(int64_t tokens) {
    offset += tokens;
    if (offset == table.block_size) ++index, offset = 0;
  }
};

// Visits one tensor's runs. Rows that share a block on both sides go head by head if `head_major`,
// and else token by token. It copies its arguments, so that the compiler may keep them in
// registers.
template <class Visit>
void walk(const CopyPlan plan, const TensorCopy tensor, bool head_major, Visit&& visit) {
  Cursor src(plan.src, plan.start), dst(plan.dst, plan.start);
  Run open{0, 0, 0};
  const auto add = [&](uint64_t from, uint64_t to, int64_t bytes) {
    if (from == open.src + open.bytes && to == open.dst + open.bytes) {
      open.bytes += bytes;
    } else {
      if (open.bytes) visit(open);
      open = {from, to, bytes};
    }
  };
  int64_t left = plan.end - plan.start;
  // Blocks of one token make runs so short that the general loop would take a fifth of the time.
  Axis heads{tensor.heads, tensor.src.head_stride, tensor.dst.head_stride};
  int64_t token_run = tensor.row_bytes;
  heads.fold_into(token_run);
  if (heads.count == 1 && std::min(plan.src.block_size, plan.dst.block_size) == 1) {
    for (; left > 0; --left, src.advance(1), dst.advance(1)) {
      add(src.address(tensor.src), dst.address(tensor.dst), token_run);
    }
  }
  while (left > 0) {
    const int64_t tokens = std::min({left, src.left_in_block(), dst.left_in_block()});
    Axis outer{tokens, tensor.src.token_stride, tensor.dst.token_stride};
    Axis inner{tensor.heads, tensor.src.head_stride, tensor.dst.head_stride};
    if (head_major) std::swap(outer, inner);
    int64_t bytes = tensor.row_bytes;
    inner.fold_into(bytes);
    if (inner.count == 1) outer.fold_into(bytes);

    const uint64_t src_corner = src.address(tensor.src), dst_corner = dst.address(tensor.dst);
    for (int64_t i = 0; i < outer.count; ++i) {
      for (int64_t j = 0; j < inner.count; ++j) {
        add(src_corner + i * outer.src_stride + j * inner.src_stride,
            dst_corner + i * outer.dst_stride + j * inner.dst_stride, bytes);
      }
    }
    src.advance(tokens);
    dst.advance(tokens);
    left -= tokens;
  }
  if (open.bytes) visit(open);
}

}  // namespace detail

// Calls visit(Run) for each longest contiguous run, in the order of the source's layout:
// reads gain from being sequential, and streaming stores hardly do.
template <class Visit>
void for_each_run(const CopyPlan& plan, Visit&& visit) {
  for (const TensorCopy& tensor : plan.tensors) {
    detail::walk(plan, tensor, tensor.src.is_head_major(), visit);
  }
}

}  // namespace pdxfer
