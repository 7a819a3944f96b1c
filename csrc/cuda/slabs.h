// Finds, from strides alone, the parts of a destination block that the copy engine can move whole.
#pragma once

#include <algorithm>
#include <vector>

#include "plan.h"

namespace pdxfer::cuda {

// Tensors that lie among each other in every block, such as K of all layers in a page-first pool.
struct Slab {
  uint64_t address;  // in block 0
  int64_t block_stride;
  int64_t extent = 0;   // from the first byte to the last
  int64_t written = 0;  // less than that if there are gaps, which belong to someone else
  std::vector<TensorCopy> tensors = {};
};

inline std::vector<Slab> find_slabs(const CopyPlan& plan) {
  std::vector<TensorCopy> tensors(plan.tensors.begin(), plan.tensors.end());
  std::ranges::sort(tensors, {}, [](const TensorCopy& tensor) { return tensor.dst.address; });
  std::vector<Slab> slabs;
  for (const TensorCopy& tensor : tensors) {
    const View& view = tensor.dst;
    const uint64_t end = view.address + (plan.dst.block_size - 1) * view.token_stride +
                         (tensor.heads - 1) * view.head_stride + tensor.row_bytes;
    const auto joins = [&](const Slab& slab) {
      return view.block_stride == slab.block_stride && view.address <= slab.address + slab.extent &&
             end <= slab.address + slab.block_stride;
    };
    if (slabs.empty() || !joins(slabs.back())) slabs.push_back({view.address, view.block_stride});
    Slab& slab = slabs.back();
    slab.extent = std::max<int64_t>(slab.extent, end - slab.address);
    slab.written += plan.dst.block_size * tensor.token_bytes();
    slab.tensors.push_back(tensor);
  }
  return slabs;
}

}  // namespace pdxfer::cuda
