// pdxfer._store: what storage back ends do without the GIL. See _store.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include "store/checksum.h"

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

}  // namespace
}  // namespace pdxfer

NB_MODULE(_store, module) { module.def("checksums", pdxfer::checksums); }
