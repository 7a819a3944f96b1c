// The control path's part of pdxfer._native. See _native.pyi.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "control/poller.h"
#include "control/zmq_socket.h"

namespace pdxfer {

inline void bind_control(nanobind::module_& module) {
  namespace nb = nanobind;
  const auto after = [](double seconds) {
    return Poller::Clock::now() + std::chrono::microseconds(int64_t(std::min(seconds, 1e6) * 1e6));
  };
  nb::class_<Poller>(module, "Poller")
      .def(nb::init<>())
      .def_prop_ro("fd", &Poller::fd)
      .def_prop_ro("interrupts", &Poller::interrupts)
      .def("watch", &Poller::watch)
      .def("unwatch", &Poller::unwatch)
      .def("wake", &Poller::wake)
      .def("take_readable", &Poller::take_readable)
      .def("has_work", &Poller::has_work)
      .def("wait_keeping_gil",
           [after](Poller& self, double seconds) { self.wait_keeping_gil(after(seconds)); })
      .def_prop_ro("loop_waiters", &Poller::loop_waiters)
      .def("add_loop_waiters", &Poller::add_loop_waiters)
      .def("wait_as_control_thread",
           [after](Poller& self, double seconds) {
             nb::gil_scoped_release release;
             self.wait_as_control_thread(after(seconds));
           })
      .def("wait_as_caller",
           [after](Poller& self, uint64_t interrupts_seen, double seconds) {
             if (!self.admit_caller(interrupts_seen)) return false;
             nb::gil_scoped_release release;
             self.wait_as_admitted_caller(after(seconds));
             return true;
           })
      .def("interrupt_caller", &Poller::interrupt_caller)
      .def("close", &Poller::close);
  nb::class_<ZmqSocket>(module, "ZmqSocket")
      .def(nb::init<const std::string&, uintptr_t>())
      .def("events", &ZmqSocket::events)
      .def("send",
           [](ZmqSocket& self, const nb::bytes& routing_id, const nb::bytes& frame) {
             return self.send({routing_id.c_str(), routing_id.size()},
                              {frame.c_str(), frame.size()});
           })
      .def("receive", [](ZmqSocket& self, bool is_router) -> nb::object {
        const std::optional<ZmqSocket::Received> received = self.receive(is_router);
        if (!received) return nb::none();
        const auto& [routing_id, frame, peer_host] = *received;
        return nb::make_tuple(nb::bytes(routing_id.data(), routing_id.size()),
                              nb::bytes(frame.data(), frame.size()), peer_host);
      });
}

}  // namespace pdxfer
