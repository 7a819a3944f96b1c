// pdxfer._index: the keys of pages, and the prefix index. See _index.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <memory>

#include "index/byte_lock.h"
#include "index/prefix_index.h"
#include "index/sha256.h"

namespace pdxfer {
namespace {

namespace nb = nanobind;

using Memory = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using PageIds = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Ids = PrefixIndex::Ids;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

void check_member(int member) {
  if (member < 0 || member >= PrefixIndex::kMostMembers) throw std::out_of_range("no such member");
}

void make_index(PrefixIndex* self, Memory memory, int64_t pages, int member, bool create,
                double timeout, int lock_fd) {
  check_member(member);
  if (pages < 1 || pages > (1 << 28) || memory.size() < PrefixIndex::bytes_for(pages) ||
      reinterpret_cast<uintptr_t>(memory.data()) % 8) {
    throw std::invalid_argument("the memory does not fit an index of that many pages");
  }
  nb::gil_scoped_release unlocked;
  new (self) PrefixIndex(memory.data(), pages, member, create, timeout, lock_fd);
}

std::span<const Key> as_keys(const nb::bytes& joined) {
  return {static_cast<const Key*>(joined.data()), joined.size() / sizeof(Key)};
}

PrefixIndex::IdSpan held(const PrefixIndex& index, const PageIds& ids) {
  const std::span span(ids.data(), ids.size());
  if (!std::ranges::all_of(span, [&](int64_t id) { return index.holds(id); })) {
    throw std::invalid_argument("a page is not held");
  }
  return span;
}

// Runs a call without the GIL, since another process may have the index's lock.
template <class Call>
auto ids_from(Call call) {
  auto ids = std::make_unique<Ids>();
  {
    nb::gil_scoped_release unlocked;
    *ids = call();
  }
  ids->reserve(1);  // an empty array needs an address too
  Ids* kept = ids.release();
  nb::capsule owner(kept, [](void* p) noexcept { delete static_cast<Ids*>(p); });
  return nb::ndarray<nb::numpy, int64_t>(kept->data(), {kept->size()}, owner);
}

nb::bytes pack_tokens(const std::vector<uint32_t>& ids) {
  static_assert(std::endian::native == std::endian::little);
  return nb::bytes(ids.data(), ids.size() * sizeof(uint32_t));
}

nb::list chain_keys(const nb::bytes& seed, const nb::bytes& tokens, size_t page_bytes) {
  if (!page_bytes) throw std::invalid_argument("a page is empty");
  const auto* first = static_cast<const uint8_t*>(seed.data());
  const auto* page = static_cast<const uint8_t*>(tokens.data());
  std::vector<uint8_t> message(first, first + seed.size());
  nb::list keys;
  for (size_t left = tokens.size() / page_bytes; left > 0; --left, page += page_bytes) {
    message.insert(message.end(), page, page + page_bytes);
    const Key key = sha256(message);
    keys.append(nb::bytes(key.data(), key.size()));
    message.assign(key.begin(), key.end());
  }
  return keys;
}

nb::tuple changes_after(PrefixIndex& index, uint64_t position) {
  std::vector<PrefixIndex::Change> changes;
  {
    nb::gil_scoped_release unlocked;
    changes = index.changes(position);
  }
  constexpr std::array kNames{"stored", "removed", "cleared"};
  nb::list listed;
  for (const auto& [key, kind] : changes) {
    listed.append(nb::make_tuple(kNames.at(kind), nb::bytes(key.data(), key.size())));
  }
  return nb::make_tuple(position, listed);
}

void bind_index(nb::module_& module) {
  using Self = PrefixIndex&;
  module.attr("MOST_MEMBERS") = PrefixIndex::kMostMembers;
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const IndexBusy& error) {
      PyErr_SetString(nb::module_::import_("pdxfer.errors").attr("Timeout").ptr(), error.what());
    } catch (const std::system_error& error) {
      errno = error.code().value();
      PyErr_SetFromErrno(PyExc_OSError);
    }
  });
  nb::class_<PrefixIndex>(module, "PrefixIndex")
      .def("__init__", make_index, nb::keep_alive<1, 2>())
      .def_static("bytes_for", &PrefixIndex::bytes_for)
      .def("match",
           [](Self self, const nb::bytes& joined) {
             return ids_from([&, keys = as_keys(joined)] { return self.match(keys); });
           })
      .def("match_each",
           [](Self self, const nb::bytes& joined) {
             return ids_from([&, keys = as_keys(joined)] { return self.match_each(keys); });
           })
      .def("contains",
           [](Self self, const nb::bytes& joined) {
             return ids_from([&, keys = as_keys(joined)] { return self.contains(keys); });
           })
      .def("changes", changes_after)
      .def("reserve",
           [](Self self, int64_t count, bool evict) {
             return ids_from([&] { return self.reserve(count, evict); });
           })
      .def("publish",
           [](Self self, const PageIds& ids, const nb::bytes& joined, uint32_t uses) {
             const auto keys = as_keys(joined);
             if (keys.size() != ids.size()) throw std::invalid_argument("a key for each page");
             return ids_from([&] { return self.publish(held(self, ids), keys, uses); });
           })
      .def("use",
           [](Self self, const PageIds& ids) {
             return ids_from([&] { return self.use(held(self, ids)); });
           })
      .def(
          "learn",
          [](Self self, const PageIds& ids, bool is_load) { self.learn(held(self, ids), is_load); },
          Unlocked())
      .def("next_to_evict",
           [](Self self, int64_t count) {
             return ids_from([&] { return self.next_to_evict(count); });
           })
      .def("keys",
           [](Self self, const PageIds& ids) {
             std::vector<Key> keys;
             for (int64_t id : held(self, ids)) keys.push_back(self.key(id));
             return nb::bytes(keys.data(), keys.size() * sizeof(Key));
           })
      .def("hold_again", [](Self self, const PageIds& ids) { self.hold_again(held(self, ids)); })
      .def(
          "release", [](Self self, const PageIds& ids) { self.release(held(self, ids)); },
          Unlocked())
      .def(
          "evict", [](Self self, const PageIds& ids) { self.evict(held(self, ids)); }, Unlocked())
      .def("clear", &PrefixIndex::clear, Unlocked())
      .def(
          "dismiss",
          [](Self self, int member) {
            check_member(member);
            self.dismiss(member);
          },
          Unlocked())
      .def("members", &PrefixIndex::members, Unlocked())
      .def(
          "counts",
          [](Self self) {
            const auto counts = self.counts();
            return std::tuple(counts.free, counts.cached, counts.held, counts.evicted);
          },
          Unlocked());
}

}  // namespace
}  // namespace pdxfer

NB_MODULE(_index, module) {
  module.def("pack_tokens", pdxfer::pack_tokens, nanobind::arg().noconvert());
  module.def("chain_keys", pdxfer::chain_keys);
  module.def("try_lock_byte", pdxfer::try_lock_byte);
  pdxfer::bind_index(module);
}
