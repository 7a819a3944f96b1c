// pdxfer.transport.data._ucx: the transfer engine and its channels. See _ucx.pyi.
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python_plan.h"
#include "transfer/engine.h"
#include "transfer/receiver.h"
#include "transfer/sender.h"
#include "transfer/socket_channel.h"
#include "transfer/ucx_channel.h"

namespace pdxfer {
namespace {

using NoGil = nb::call_guard<nb::gil_scoped_release>;
using namespace nb::literals;
using CopyRow = std::array<int64_t, sizeof(TensorCopy) / sizeof(int64_t)>;
using SpanRow = std::tuple<HostIds, int64_t, int64_t>;

// Dropping a shared_ptr that nanobind made takes the GIL, which the engine's thread must never wait
// for. So Python holds these handles, and the pointers inside are plain C++ ones.
template <class T>
struct Handle {
  std::shared_ptr<T> target;
  T* operator->() const { return target.get(); }
};

template <class T, class... Arguments>
void emplace(Handle<T>* handle, Arguments&&... arguments) {
  new (handle) Handle<T>{std::make_shared<T>(std::forward<Arguments>(arguments)...)};
}

template <class T>
struct Running {
  std::shared_ptr<T> link;
  Engine* engine;
  uint64_t id;
};

struct SourceHandle {
  std::shared_ptr<Source> source;
  Engine* engine;
};

struct SendHandle : Handle<Send> {
  std::shared_ptr<Sender> sender;
};

nb::bytes to_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }
std::string from_bytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

template <class Atomics>
auto snapshot(const Atomics& values) {
  return std::vector<typename Atomics::value_type::value_type>(values.begin(), values.end());
}

void bind_ucx(nb::module_& module) {
  module.def("version", [] { return std::string(ucp_get_version_string()); });
  nb::class_<Handle<Context>>(module, "Context")
      .def(
          "__init__",
          [](Handle<Context>* self, const std::map<std::string, std::string>& settings,
             const std::map<std::string, std::string>& tcp_addresses,
             bool any_route) { emplace(self, settings, TcpAddresses(tcp_addresses, any_route)); },
          NoGil())
      .def("describe", [](Handle<Context>& self) { return self->describe(); });
  nb::class_<Handle<Registration>>(module, "Registration")
      .def(
          "__init__",
          [](Handle<Registration>* self, Handle<Context>& context, uint64_t address, uint64_t size,
             bool on_gpu) { emplace(self, context.target, address, size, on_gpu); },
          NoGil())
      .def("key", [](Handle<Registration>& self) { return to_bytes(self->key()); });
  nb::class_<Handle<Connection>>(module, "Connection")
      .def(
          "__init__",
          [](Handle<Connection>* self, Handle<Context>& context) { emplace(self, context.target); },
          NoGil())
      .def("address", [](Handle<Connection>& self) { return to_bytes(self->address()); })
      .def("connect",
           [](Handle<Connection>& self, const nb::bytes& address) {
             const std::string packed = from_bytes(address);
             nb::gil_scoped_release release;
             self->connect(packed);
           })
      .def("transports", [](Handle<Connection>& self) { return self->transports(); })
      .def("close", [](Handle<Connection>& self) { self->close(); }, NoGil());
}

Handle<Channel> ucx_channel(Handle<Connection>& connection,
                            const std::vector<Handle<Registration>>& registrations,
                            const std::vector<nb::bytes>& remote_keys,
                            std::optional<uint64_t> ring_address, int64_t slot_bytes) {
  std::vector<std::shared_ptr<Registration>> locals;
  for (const auto& registration : registrations) locals.push_back(registration.target);
  std::vector<std::string> keys;
  for (const nb::bytes& key : remote_keys) keys.push_back(from_bytes(key));
  return {std::make_shared<UcxChannel>(connection.target, locals, keys, ring_address, slot_bytes)};
}

void bind_channels(nb::module_& module) {
  nb::class_<Handle<Channel>>(module, "Channel");
  module.def("ucx_channel", ucx_channel, "connection"_a, "local_regions"_a = nb::tuple(),
             "remote_keys"_a = nb::tuple(), "ring_address"_a = nb::none(), "slot_bytes"_a = 0);
  nb::class_<Handle<SocketThreads>>(module, "SocketThreads")
      .def("__init__", [](Handle<SocketThreads>* self, int count) { emplace(self, count); });
  module.def(
      "socket_channel",
      [](const std::vector<int>& fds, Handle<SocketThreads>& threads,
         std::optional<int64_t> direct_from, std::optional<std::pair<int, uint64_t>> slot_file) {
        std::optional<SlotFile> file;
        if (slot_file) file = SlotFile{slot_file->first, slot_file->second};
        return Handle<Channel>{
            std::make_shared<SocketChannel>(fds, threads.target, direct_from, file)};
      },
      "fds"_a, "threads"_a, "direct_from"_a.none(), "slot_file"_a.none());
}

void bind_route(nb::module_& module) {
  nb::enum_<Lane>(module, "Lane")
      .value("mapped", Lane::mapped)
      .value("put", Lane::put)
      .value("packed", Lane::packed);
  nb::class_<RouteTable>(module, "RouteTable")
      .def(nb::init<int64_t, int64_t, int64_t, int64_t, bool, bool, int64_t, int64_t, int64_t>(),
           "src_table"_a, "src_block_rows"_a, "dst_block_rows"_a, "ratio"_a, "opaque"_a,
           "is_state"_a, "dcp_rank"_a, "dcp_size"_a, "interleave"_a);
  nb::class_<Piece>(module, "Piece")
      .def(
          "__init__",
          [](Piece* self, const CopyRow& copy, int64_t layer, int64_t table, int64_t kind,
             int64_t src_region, int64_t dst_region) {
            new (self)
                Piece{std::bit_cast<TensorCopy>(copy), layer, table, kind, src_region, dst_region};
          },
          "copy"_a, "layer"_a, "table"_a, "kind"_a = 0, "src_region"_a = 0, "dst_region"_a = 0);
}

Extent make_extent(uint64_t leg, const std::vector<SpanRow>& spans) {
  Extent extent{leg, {}};
  for (const auto& [ids, start, end] : spans) {
    extent.spans.push_back({{ids.data(), ids.data() + ids.size()}, start, end});
  }
  return extent;
}

void bind_requests(nb::module_& module) {
  nb::class_<SourceHandle>(module, "Source")
      .def(
          "__init__",
          [](SourceHandle* self, Engine& engine, const std::vector<size_t>& id_counts,
             size_t layers, int64_t tokens) {
            new (self) SourceHandle{std::make_shared<Source>(id_counts, layers, tokens), &engine};
          },
          nb::keep_alive<1, 2>())
      .def("set_ids", [](SourceHandle& self, size_t table, size_t first,
                         const HostIds& ids) { self.source->set_ids(table, first, as_span(ids)); })
      .def("reached", [](SourceHandle& self) { return self.source->reached(); })
      .def("give",
           [](SourceHandle& self, size_t layer, int64_t start, int64_t end, uint64_t event) {
             const bool taken = self.source->give(layer, start, end, event);
             if (self.source->take_awaited()) self.engine->hint();
             return taken;
           });
  nb::class_<SendHandle>(module, "Send")
      .def_prop_ro("written",
                   [](SendHandle& self) { return self.sender->has_written(*self.target); })
      .def_prop_ro("busy_seconds", [](SendHandle& self) { return self->busy_seconds.load(); })
      .def_prop_ro("bytes", [](SendHandle& self) { return snapshot(self->bytes); })
      .def_prop_ro("began", [](SendHandle& self) { return snapshot(self->began); })
      .def_prop_ro("ended", [](SendHandle& self) { return snapshot(self->ended); });
  nb::class_<Handle<Grant>>(module, "Grant")
      .def("watch", [](Handle<Grant>& self, size_t layer) { return self->watch(layer); })
      .def_prop_ro("complete", [](Handle<Grant>& self) { return self->is_complete(); })
      .def_prop_ro("bytes", [](Handle<Grant>& self) { return snapshot(self->bytes); })
      .def_prop_ro("landed_at", [](Handle<Grant>& self) { return snapshot(self->landed_at); });
}

template <class T>
nb::class_<Running<T>> bind_link(nb::module_& module, const char* name) {
  return nb::class_<Running<T>>(module, name)
      .def_ro("id", &Running<T>::id)
      .def("stop",
           [](Running<T>& self, uint64_t leg) {
             self.engine->post(self.id, [leg](Link& link) { link.stop(leg); });
           })
      .def("close", [](Running<T>& self) { self.engine->close(self.id); });
}

template <class T, class Request>
Handle<Request> start(Running<T>& self, std::shared_ptr<Request> request) {
  self.engine->post(self.id, [request](Link& link) { static_cast<T&>(link).start(request); });
  return {request};
}

using RemoteRow = std::tuple<uint64_t, std::optional<uint64_t>>;
using RuleRow = std::tuple<Lane, std::optional<int64_t>>;

void make_sender(Running<Sender>* self, Engine& engine, Executor& executor,
                 Handle<Channel>& channel, const LinkParts& parts,
                 const std::vector<RemoteRow>& rows, const std::vector<RuleRow>& rule_rows,
                 uint64_t staging, int64_t frame_bytes) {
  std::vector<Remote> remotes;
  for (const auto& [address, mapped_at] : rows) remotes.push_back({address, mapped_at});
  std::vector<LaneRule> rules;
  for (const auto& [lane, put_from] : rule_rows) rules.push_back({lane, put_from});
  auto link = std::make_shared<Sender>(channel.target, parts, executor, remotes, rules,
                                       Frames{staging, frame_bytes});
  new (self) Running<Sender>{link, &engine, engine.add(link)};
}

void bind_links(nb::module_& module) {
  nb::enum_<SumKind>(module, "SumKind")
      .value("none", SumKind::none)
      .value("legacy", SumKind::legacy)
      .value("xxh3", SumKind::xxh3);
  nb::class_<LinkParts>(module, "LinkParts")
      .def(
          "__init__",
          [](LinkParts* self, const std::vector<Piece>& pieces,
             const std::vector<RouteTable>& tables, int64_t ring_slots, int64_t slot_bytes,
             SumKind sum, uint64_t scratch, size_t scratch_bytes) {
            new (self) LinkParts{{pieces, tables},
                                 {ring_slots, slot_bytes},
                                 sum,
                                 {reinterpret_cast<char*>(scratch), scratch_bytes}};
          },
          "pieces"_a, "tables"_a, "ring_slots"_a, "slot_bytes"_a, "sum"_a, "scratch"_a,
          "scratch_bytes"_a);
  bind_link<Sender>(module, "Sender")
      .def("__init__", make_sender, nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("start", [](Running<Sender>& self, SourceHandle& source, uint64_t leg,
                       const std::vector<SpanRow>& spans) {
        return SendHandle{
            start(self, std::make_shared<Send>(self.link->route(), self.link->rules(),
                                               source.source, make_extent(leg, spans))),
            self.link};
      });
  bind_link<Receiver>(module, "Receiver")
      .def(
          "__init__",
          [](Running<Receiver>* self, Engine& engine, Executor& executor, Handle<Channel>& channel,
             const LinkParts& parts, uint64_t ring_address, bool ring_on_gpu) {
            auto link = std::make_shared<Receiver>(channel.target, parts, executor, ring_address,
                                                   ring_on_gpu);
            new (self) Running<Receiver>{link, &engine, engine.add(link)};
          },
          nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("start", [](Running<Receiver>& self, uint64_t leg, const std::vector<SpanRow>& spans) {
        return start(self, std::make_shared<Grant>(self.link->route(), make_extent(leg, spans)));
      });
}

void bind_engine(nb::module_& module) {
  nb::enum_<EventKind>(module, "EventKind")
      .value("connected", EventKind::connected)
      .value("broken", EventKind::broken)
      .value("violated", EventKind::violated)
      .value("closed", EventKind::closed)
      .value("stopped", EventKind::stopped)
      .value("landed", EventKind::landed)
      .value("corrupt", EventKind::corrupt);
  nb::class_<Event>(module, "Event")
      .def_ro("kind", &Event::kind)
      .def_ro("link", &Event::link)
      .def_ro("leg", &Event::leg)
      .def_ro("text", &Event::text)
      .def_ro("piece", &Event::piece);
  nb::class_<Engine>(module, "Engine")
      .def(nb::init<>())
      .def_prop_ro("events_fd", &Engine::events_fd)
      .def("hurry", &Engine::hurry)
      .def("shut_down", &Engine::shut_down, NoGil())
      .def("close_descriptors", &Engine::close_descriptors)
      .def("take_events", &Engine::take_events);
}

}  // namespace
}  // namespace pdxfer

NB_MODULE(_ucx, module) {
  nanobind::module_::import_("pdxfer._native");  // for Executor
  pdxfer::bind_ucx(module);
  pdxfer::bind_channels(module);
  pdxfer::bind_engine(module);
  pdxfer::bind_route(module);
  pdxfer::bind_requests(module);
  pdxfer::bind_links(module);
}
