// A CopyPlan as Python holds it, shared by the native modules.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>

#include "plan.h"

namespace pdxfer {

namespace nb = nanobind;

using HostIds = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using AnyIds = nb::ndarray<nb::ro, nb::ndim<1>, nb::c_contig>;
using TensorRows = nb::ndarray<const int64_t, nb::shape<-1, sizeof(TensorCopy) / sizeof(int64_t)>,
                               nb::c_contig, nb::device::cpu>;

inline std::span<const int64_t> as_span(const HostIds& ids) { return {ids.data(), ids.size()}; }

inline std::span<const TensorCopy> as_span(const TensorRows& rows) {
  return {reinterpret_cast<const TensorCopy*>(rows.data()), rows.shape(0)};
}

// Keeps alive the arrays that a plan borrows, and the memory that it copies.
struct OwnedPlan {
  TensorRows rows;
  AnyIds src_ids, dst_ids;
  nb::object memory;
  CopyPlan plan;

  // For whatever walks the block ids on the CPU.
  const CopyPlan& on_host() const {
    for (const AnyIds* ids : {&src_ids, &dst_ids}) {
      if (ids->device_type() == nb::device::cuda::value) {
        throw std::invalid_argument("this plan's block ids are on a GPU, not in host memory");
      }
    }
    return plan;
  }
};

}  // namespace pdxfer
