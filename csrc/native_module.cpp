// pdxfer._native: plans, the CPU executor and the claims on blocks. See _native.pyi.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "block_claims.h"
#include "control/bindings.h"
#include "cpu/cpu_executor.h"
#include "mapping.h"
#include "memory_file.h"
#include "python_plan.h"
#include "relay_executor.h"

namespace pdxfer {
namespace {

using namespace nb::literals;

nb::ndarray<nb::numpy, int64_t> to_numpy(std::vector<int64_t> values,
                                         std::initializer_list<size_t> shape) {
  auto* kept = new std::vector<int64_t>(std::move(values));
  kept->reserve(1);  // an empty array needs an address too
  nb::capsule owner(kept, [](void* p) noexcept { delete static_cast<std::vector<int64_t>*>(p); });
  return {kept->data(), shape, owner};
}

nb::tuple to_numpy(IndexedPlan plan) {
  constexpr size_t kColumns = sizeof(TensorCopy) / sizeof(int64_t);
  const auto* first = reinterpret_cast<const int64_t*>(plan.tensors.data());
  const size_t rows = plan.tensors.size(), tokens = plan.indices.size() / 4;
  return nb::make_tuple(to_numpy({first, first + rows * kColumns}, {rows, kColumns}),
                        to_numpy(std::move(plan.indices), {tokens, 4}));
}

BlockTable table_of(const AnyIds& ids, int64_t block_size, int64_t end) {
  const bool narrow = ids.dtype() == nb::dtype<int32_t>();
  if (!narrow && ids.dtype() != nb::dtype<int64_t>()) {
    throw std::invalid_argument("block ids must be int32 or int64");
  }
  if (block_size < 1 || int64_t(ids.size()) * block_size < end) {
    throw std::invalid_argument("the block ids do not cover the tokens");
  }
  return {ids.data(), block_size, 0, narrow};
}

void make_plan(OwnedPlan* self, TensorRows rows, AnyIds src_ids, int64_t src_block_size,
               AnyIds dst_ids, int64_t dst_block_size, int64_t start, int64_t end,
               nb::object memory) {
  if (start < 0 || start > end) throw std::invalid_argument("the token range is reversed");
  const CopyPlan plan{as_span(rows), table_of(src_ids, src_block_size, end),
                      table_of(dst_ids, dst_block_size, end), start, end};
  for (const TensorCopy& tensor : plan.tensors) {
    if (tensor.heads < 1 || tensor.row_bytes < 1) throw std::invalid_argument("a tensor is empty");
  }
  new (self) OwnedPlan{rows, src_ids, dst_ids, memory, plan};
}

void bind_plan(nb::module_& module) {
  nb::class_<OwnedPlan>(module, "CopyPlan")
      .def("__init__", make_plan)
      .def_prop_ro("bytes", [](const OwnedPlan& self) { return self.plan.bytes(); })
      .def("indexed", [](const OwnedPlan& self) { return to_numpy(IndexedPlan(self.on_host())); })
      .def("count_runs", [](const OwnedPlan& self) {
        int64_t count = 0;
        for_each_run(self.on_host(), [&](const Run&) { ++count; });
        return count;
      });
}

uint64_t checksum_of(CpuExecutor& executor, const OwnedPlan& owned, bool head_major,
                     int64_t block_rows, bool copies) {
  CopyPlan plan = owned.on_host();
  if (plan.tensors.size() != 1 || plan.start == plan.end || block_rows < 1) {
    throw std::invalid_argument("a checksum is of some rows of one tensor, in blocks of some rows");
  }
  uint64_t sum = 0;
  plan.sum = {&sum, head_major, block_rows};
  copies ? void(executor.submit({&plan, 1}, Reuse::later)) : executor.sum({&plan, 1});
  return sum;
}

void bind_executors(nb::module_& module) {
  nb::class_<Executor>(module, "Executor")
      .def(
          "submit",
          [](Executor& self, const std::vector<const OwnedPlan*>& owned) {
            std::vector<CopyPlan> plans;
            for (const OwnedPlan* one : owned) plans.push_back(one->on_host());
            return self.submit(plans, Reuse::later);
          },
          nb::call_guard<nb::gil_scoped_release>())
      .def("finished", &Executor::finished)
      .def("has_fired", &Executor::has_fired)
      .def("adopt_thread", &Executor::adopt_thread);
  nb::class_<RelayExecutor, Executor>(module, "RelayExecutor")
      .def(nb::init<uint64_t, uint64_t, uint64_t, uint64_t>())
      .def("take",
           [](RelayExecutor& self) -> nb::object {
             auto batch = [&] {
               const nb::gil_scoped_release without_gil;
               return self.take();
             }();
             if (!batch) return nb::none();
             nb::list plans;
             for (IndexedPlan& plan : *batch) plans.append(to_numpy(std::move(plan)));
             return plans;
           })
      .def("finish", &RelayExecutor::finish)
      .def("close", &RelayExecutor::close);
  nb::class_<CpuExecutor, Executor>(module, "CpuExecutor")
      .def(nb::init<int, const std::string&>(), "threads"_a, "simd"_a = "")
      .def(
          "run",
          [](CpuExecutor& self, const OwnedPlan& plan, bool streaming) {
            self.submit({&plan.on_host(), 1}, streaming ? Reuse::later : Reuse::soon);
          },
          "plan"_a, "streaming"_a = true, nb::call_guard<nb::gil_scoped_release>())
      .def("checksum", checksum_of, "plan"_a, "head_major"_a, "block_rows"_a, "copies"_a,
           nb::call_guard<nb::gil_scoped_release>());
  module.def("simd_levels", [] {
    std::vector<std::string> names;
    for (const SimdLevel& level : simd_levels()) names.push_back(level.name);
    return names;
  });
}

// Runs `call` without the GIL, and raises the failure of a system call as an OSError.
template <class Call>
auto call_system(Call&& call) {
  try {
    nb::gil_scoped_release release;
    return call();
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  }
}

nb::ndarray<nb::numpy, uint8_t> map_memory(int fd, size_t size, bool fresh) {
  Mapping* mapping = call_system([&] { return new Mapping(fd, size, fresh); });
  nb::capsule owner(mapping, [](void* p) noexcept { delete static_cast<Mapping*>(p); });
  return {mapping->data(), {size}, owner};
}

void bind_memory(nb::module_& module) {
  module.def("map_memory", map_memory);
  module.def("create_memory_file", [](const char* name) {
    return call_system([&] { return memory_file::create(name); });
  });
  module.def("can_shrink",
             [](int fd) { return call_system([&] { return memory_file::can_shrink(fd); }); });
}

std::optional<int64_t> first_outside(const HostIds& ids, int64_t blocks) {
  for (int64_t id : as_span(ids)) {
    if (id < 0 || id >= blocks) return id;
  }
  return std::nullopt;
}

std::span<const int64_t> in_range(const BlockClaims& claims, const HostIds& ids) {
  if (first_outside(ids, claims.size())) throw std::out_of_range("a block id is outside the pool");
  return as_span(ids);
}

// These keep the GIL, which is the lock of the claims.
void bind_block_claims(nb::module_& module) {
  nb::class_<BlockClaims>(module, "BlockClaims")
      .def(nb::init<int64_t>())
      .def_prop_ro("free", &BlockClaims::free)
      .def("free_bits",
           [](const BlockClaims& self) {
             return nb::bytes(self.free_bits().data(), self.free_bits().size_bytes());
           })
      .def("take",
           [](BlockClaims& self, size_t count, BlockClaims::Claim claim) -> nb::object {
             if (count > size_t(self.free())) return nb::none();
             std::vector<int64_t> ids(count);
             self.take(ids, claim);
             return to_numpy(std::move(ids), {count}).cast();
           })
      .def("add", [](BlockClaims& self, const HostIds& ids,
                     BlockClaims::Claim claim) { return self.add(in_range(self, ids), claim); })
      .def("add_reader",
           [](BlockClaims& self, const HostIds& ids) { self.add_reader(in_range(self, ids)); })
      .def("remove_reader",
           [](BlockClaims& self, const HostIds& ids) { self.remove_reader(in_range(self, ids)); })
      .def("remove", [](BlockClaims& self, const HostIds& ids, BlockClaims::Claim claim) {
        return self.remove(in_range(self, ids), claim);
      });
}

}  // namespace
}  // namespace pdxfer

NB_MODULE(_native, module) {
  // Daemon threads may hold objects at exit, which is no leak.
  nanobind::set_leak_warnings(false);
  pdxfer::bind_plan(module);
  pdxfer::bind_control(module);
  pdxfer::bind_executors(module);
  pdxfer::bind_block_claims(module);
  module.def("first_outside", pdxfer::first_outside);
  pdxfer::bind_memory(module);
}
