// pdxfer._store: what storage back ends do without the GIL. See _store.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include "store/store.h"
#include "store/usrbio.h"
#include "xxh3.h"

namespace pdxfer {
namespace {

namespace nb = nanobind;

// Storage is called on daemon threads. Python ends one that asks for the GIL during its exit by
// unwinding it, which would abort the process in a destructor, so such a thread sleeps here.
class WithoutGil {
 public:
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

using Rows = std::vector<std::vector<uint64_t>>;

nb::bytes checksums(const std::vector<std::string>& names, const Rows& addresses,
                    const Rows& sizes) {
  std::vector<Digest> digests;
  {
    const WithoutGil unlocked;
    for (size_t row = 0; row < names.size(); ++row) {
      Checksum checksum;
      for (size_t at = 0; at < addresses.at(row).size(); ++at) {
        checksum.add(reinterpret_cast<const char*>(addresses[row][at]), sizes.at(row).at(at));
      }
      checksum.add(names[row].data(), names[row].size());
      digests.push_back(checksum.finish());
    }
  }
  return nb::bytes(digests.data(), digests.size() * sizeof(Digest));
}

using Addresses = nb::ndarray<const int64_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
// The fields of Share in file.py.
using ShareRows =
    std::vector<std::tuple<std::string, std::string, uint64_t, std::string, std::vector<size_t>>>;
using Buffers = std::vector<std::pair<Addresses, size_t>>;

// Paths are bytes, and need not be UTF-8.
std::string raw(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// The arguments of a call, in a form that can be used without the GIL.
struct Batch {
  Batch(const ShareRows& rows, const std::vector<nb::bytes>& names, const Buffers& buffers = {}) {
    for (const auto& key : names) keys.push_back(raw(key));
    for (const auto& [fingerprint, suffix, page_bytes, about, parts] : rows) {
      Share& share = shares.emplace_back(Share{{fingerprint, suffix}, page_bytes, about, {}});
      for (const size_t part : buffers.empty() ? std::vector<size_t>() : parts) {
        const auto& [addresses, bytes] = buffers.at(part);
        share.parts.push_back({addresses.data(), addresses.shape(1), bytes});
      }
    }
  }

  Shares shares;
  Keys keys;
};

std::vector<bool> booleans(const Flags& flags) { return {flags.begin(), flags.end()}; }

template <Flags (Store::*kMove)(const Shares&, const Keys&)>
std::vector<bool> move_pages(Store& store, const ShareRows& rows,
                             const std::vector<nb::bytes>& keys, const Buffers& buffers) {
  const Batch batch(rows, keys, buffers);
  const WithoutGil unlocked;
  return booleans((store.*kMove)(batch.shares, batch.keys));
}

void bind_store(nb::module_& module) {
  using Unlocked = nb::call_guard<WithoutGil>;
  using Names = const std::vector<nb::bytes>&;
  nb::class_<Store>(module, "Store")
      .def(
          "__init__",
          [](Store* store, const nb::bytes& root, std::optional<uint64_t> cap, bool direct) {
            new (store) Store(raw(root), cap, direct);
          },
          nb::arg(), nb::arg().none(), nb::arg())
      .def("add_system_channel",
           [](Store& store, bool write) {
             (write ? store.writers : store.readers).add(system_channel());
           })
      .def(
          "add_usrbio_channel",
          [](Store& store, bool write, Usrbio& api, uintptr_t ring, int entries, uintptr_t buffer) {
            (write ? store.writers : store.readers)
                .add(api.channel(reinterpret_cast<void*>(ring), entries,
                                 reinterpret_cast<char*>(buffer)));
          },
          nb::keep_alive<1, 3>())
      .def("exists",
           [](Store& store, const ShareRows& rows, Names keys, bool leading) {
             const Batch batch(rows, keys);
             const WithoutGil unlocked;
             return booleans(store.exists(batch.shares, batch.keys, leading));
           })
      .def("put", move_pages<&Store::put>)
      .def("get", move_pages<&Store::get>)
      .def("touch",
           [](Store& store, const ShareRows& rows, Names keys) {
             const Batch batch(rows, keys);
             const WithoutGil unlocked;
             store.touch(batch.shares, batch.keys);
           })
      .def("verify",
           [](Store& store, const std::string& fingerprint, const std::string& suffix,
              const nb::bytes& name, bool version_1) {
             const std::string key = raw(name);
             const WithoutGil unlocked;
             return store.verify({fingerprint, suffix}, key, version_1);
           })
      .def("take_warnings",
           [](Store& store) {
             nb::list warnings;
             for (const auto& text : store.take_warnings()) {
               warnings.append(nb::bytes(text.data(), text.size()));
             }
             return warnings;
           })
      .def("lacks_marker", &Store::lacks_marker)
      .def(
          "settle", [](Store& store) { return store.readers.settle() && store.writers.settle(); },
          Unlocked())
      .def(
          "clear", [](Store& store, const std::string& only) { return store.segments.clear(only); },
          Unlocked())
      .def(
          "bytes_by_fingerprint",
          [](Store& store) { return store.segments.bytes_by_fingerprint(); }, Unlocked())
      .def(
          "maintain", [](Store& store) { store.segments.maintain(); }, Unlocked())
      .def("wants_maintenance", [](Store& store) { return store.segments.wants_maintenance(); })
      .def("stop_maintenance", [](Store& store) { store.segments.stop_maintenance(); });
}

void bind_usrbio(nb::module_& module) {
  nb::class_<Usrbio>(module, "Usrbio")
      .def("__init__",
           [](Usrbio* api, uintptr_t library, double timeout) {
             new (api) Usrbio(reinterpret_cast<void*>(library), timeout);
           })
      .def("add_iov", [](Usrbio& api, uintptr_t iov, uintptr_t base, size_t bytes) {
        api.add_iov(reinterpret_cast<void*>(iov), reinterpret_cast<char*>(base), bytes);
      });
}

}  // namespace
}  // namespace pdxfer

NB_MODULE(_store, module) {
  using namespace pdxfer;
  // A daemon thread may still be in a call when Python exits.
  nb::set_leak_warnings(false);
  module.attr("BUFFER_BYTES") = Channel::kBufferBytes;
  module.def("checksums", checksums);
  nb::exception<Stalled>(module, "Stalled", PyExc_RuntimeError);
  bind_store(module);
  bind_usrbio(module);
}
