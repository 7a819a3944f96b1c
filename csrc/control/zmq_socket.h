// Sends and receives on a socket that pyzmq made, without letting go of the GIL as pyzmq does.
// None of these calls blocks. poller.h says why the GIL is worth keeping.
#pragma once

#include <dlfcn.h>

#include <cerrno>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

namespace pdxfer {

// A function of a library that is loaded already.
template <class Signature>
struct LibraryFunction {
  LibraryFunction(void* library, const char* name)
      : address(library ? dlsym(library, name) : nullptr) {
    if (!address) throw std::runtime_error(std::string("pyzmq's libzmq does not export ") + name);
  }
  auto operator()(auto... arguments) const {
    return reinterpret_cast<Signature*>(address)(arguments...);
  }
  void* const address;
};

class ZmqSocket {
 public:
  struct Received {
    std::string routing_id, frame, peer_host;
  };

  // `library` is the path of pyzmq's compiled module, through which its own libzmq is found.
  // The owner must not call this object after it has closed the socket.
  ZmqSocket(const std::string& library, uintptr_t socket)
      : library_(dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD)),
        socket_(reinterpret_cast<void*>(socket)) {}

  // Whether a frame can be received and whether one can be sent, as ZMQ_POLLIN and ZMQ_POLLOUT.
  int events() {
    int events = 0;
    size_t size = sizeof events;
    again_if_interrupted([&] { return getsockopt_(socket_, kEvents, &events, &size); });
    return events;
  }

  // Returns 0 or an error number. `routing_id` is empty unless the socket is a ROUTER.
  int send(std::string_view routing_id, std::string_view frame) {
    const auto send_part = [&](std::string_view part, int flags) {
      return again_if_interrupted([&] { return send_(socket_, part.data(), part.size(), flags); });
    };
    const bool is_routed = routing_id.empty() || send_part(routing_id, kDontWait | kSendMore);
    return is_routed && send_part(frame, kDontWait) ? 0 : errno;
  }

  // The first frame of the next message. Any further frames are left for later releases to use.
  std::optional<Received> receive(bool is_router) {
    Received received;
    Message message;
    msg_init_(&message);
    int parts = 0;
    while (again_if_interrupted([&] { return msg_recv_(&message, socket_, kDontWait); })) {
      const std::string_view part(msg_data_(&message), msg_size_(&message));
      if (parts < is_router) received.routing_id = part;
      if (parts++ == is_router) {
        received.frame = part;
        if (const char* host = msg_gets_(&message, "Peer-Address")) received.peer_host = host;
      }
      if (!msg_more_(&message)) break;
    }
    msg_close_(&message);
    return parts ? std::optional(std::move(received)) : std::nullopt;
  }

 private:
  // From zmq.h, whose binary interface has been stable since libzmq 4.2.
  static constexpr int kEvents = 15, kDontWait = 1, kSendMore = 2;
  struct alignas(void*) Message {
    unsigned char bytes[64];
  };

  // Returns whether the call succeeded.
  template <class Call>
  static bool again_if_interrupted(Call&& call) {
    while (call() < 0) {
      if (errno != EINTR) return false;
    }
    return true;
  }

  void* const library_;
  void* const socket_;
  LibraryFunction<int(void*, int, void*, size_t*)> getsockopt_{library_, "zmq_getsockopt"};
  LibraryFunction<int(void*, const void*, size_t, int)> send_{library_, "zmq_send"};
  LibraryFunction<int(Message*)> msg_init_{library_, "zmq_msg_init"};
  LibraryFunction<int(Message*, void*, int)> msg_recv_{library_, "zmq_msg_recv"};
  LibraryFunction<char*(Message*)> msg_data_{library_, "zmq_msg_data"};
  LibraryFunction<size_t(Message*)> msg_size_{library_, "zmq_msg_size"};
  LibraryFunction<int(Message*)> msg_more_{library_, "zmq_msg_more"};
  LibraryFunction<const char*(Message*, const char*)> msg_gets_{library_, "zmq_msg_gets"};
  LibraryFunction<int(Message*)> msg_close_{library_, "zmq_msg_close"};
};

}  // namespace pdxfer
