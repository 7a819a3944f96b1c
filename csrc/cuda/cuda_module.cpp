// pdxfer._cuda: the CUDA executor, pinned memory and CUDA IPC. See _cuda.pyi.
#include <nanobind/stl/string.h>

#include "cuda/cuda_executor.h"
#include "cuda/ipc.h"
#include "cuda/pinning.h"
#include "python_plan.h"

namespace pdxfer::cuda {
namespace {

using namespace nb::literals;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

Backend backend_named(const std::string& name) {
  if (name == "auto") return Backend::automatic;
  if (name == "kernel") return Backend::kernel;
  if (name == "direct") return Backend::direct;
  if (name == "staged") return Backend::staged;
  throw std::invalid_argument("there is no back end named " + name);
}

void bind_executor(nb::module_& module) {
  nb::class_<CudaExecutor, Executor>(module, "CudaExecutor")
      .def(nb::init<int, int64_t, uint32_t, uint32_t>(), "device"_a, "staging_bytes"_a = 64 << 20,
           "block_quota"_a = 0, "block_threads"_a = 0, WithoutGil())
      .def_prop_ro("takes_remote_writes", &CudaExecutor::takes_remote_writes)
      .def(
          "launch",
          [](CudaExecutor& self, const OwnedPlan& plan, uint64_t stream, const std::string& backend,
             uint32_t unroll, uint32_t block_quota, uint32_t block_threads) {
            self.launch(plan.plan, reinterpret_cast<cudaStream_t>(stream),
                        {backend_named(backend), unroll, block_quota, block_threads});
          },
          "plan"_a, "stream"_a, "backend"_a = "auto", "unroll"_a = 0, "block_quota"_a = 0,
          "block_threads"_a = 0, WithoutGil())
      .def(
          "run",
          [](CudaExecutor& self, const OwnedPlan& plan, const std::string& backend) {
            self.run(plan.plan, {backend_named(backend)});
          },
          "plan"_a, "backend"_a = "auto", WithoutGil());
}

void bind_memory(nb::module_& module) {
  nb::class_<Pinned>(module, "Pinned")
      .def(nb::init<int, uint64_t, int64_t>(), WithoutGil())
      .def("close", &Pinned::close, WithoutGil());
  nb::class_<KnownRange>(module, "KnownRange").def(nb::init<int, uint64_t, uint64_t>());
  nb::class_<DeviceMemory>(module, "DeviceMemory")
      .def(nb::init<int, uint64_t>(), WithoutGil())
      .def_prop_ro("address", &DeviceMemory::address)
      .def("close", &DeviceMemory::close, WithoutGil());
  nb::class_<PeerMemory>(module, "PeerMemory")
      .def("__init__",
           [](PeerMemory* self, int device, const nb::bytes& handle, uint64_t bytes) {
             const std::string packed(handle.c_str(), handle.size());
             const nb::gil_scoped_release without_gil;
             new (self) PeerMemory(device, packed, bytes);
           })
      .def_prop_ro("address", &PeerMemory::address)
      .def("close", &PeerMemory::close, WithoutGil());
  module.def("share", [](int device, uint64_t address, uint64_t bytes) {
    const auto [handle, offset] = share(device, address, bytes);
    return nb::make_tuple(nb::bytes(handle.data(), handle.size()), offset);
  });
}

std::string pci_bus_id(int device) {
  char text[32];
  check(cudaDeviceGetPCIBusId(text, sizeof text, device), "find the device on the PCI bus");
  return text;
}

}  // namespace
}  // namespace pdxfer::cuda

NB_MODULE(_cuda, module) {
  namespace nb = nanobind;
  nb::module_::import_("pdxfer._native");
  const nb::object errors = nb::module_::import_("pdxfer.errors");
  nb::exception<pdxfer::cuda::Error>(module, "CudaError", errors.attr("TransportError"));
  nb::exception<pdxfer::cuda::NoRoom>(module, "NoRoom", errors.attr("OutOfMemory"));
  pdxfer::cuda::bind_executor(module);
  pdxfer::cuda::bind_memory(module);
  module.def("pci_bus_id", pdxfer::cuda::pci_bus_id);
}
