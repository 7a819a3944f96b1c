// The UCX path to one peer. Each has a worker of its own, because destroying the worker is the one
// thing that is sure to stop that peer's late writes, and it must not disturb the others.
#pragma once

#include <deque>
#include <vector>

#include "plan.h"
#include "ucx/context.h"

namespace pdxfer {

// Used by one thread at a time. Failures are thrown, by the call that meets them or by progress().
class Connection {
 public:
  explicit Connection(std::shared_ptr<Context> context);
  Connection(const Connection&) = delete;
  ~Connection() { close(); }

  std::string address() const;
  void connect(const std::string& address);
  // The transport and the device of each way that UCX chose in connect().
  std::vector<std::pair<std::string, std::string>> transports() const;
  // Returns a number that stands for the peer's memory in put(), which needs a key that is not
  // empty.
  size_t add_remote(const std::string& key);
  // Cancels whatever is in flight. Afterwards no network peer can write through this connection.
  void close();

  // Messages arrive whole, but not always in order.
  void send(std::string message);
  std::deque<std::string>& inbox() { return inbox_; }

  void put(const Run& run, const Registration& local, size_t remote);
  // Returns a number for is_flushed(), which holds once all puts so far are in the peer's memory.
  uint64_t flush();
  bool is_flushed(uint64_t number) const { return number <= flushed_; }

  bool progress();
  // True if `fd()` will become readable at the next event, and false if one is here already.
  bool arm();
  int fd() const { return fd_; }

 private:
  static ucs_status_t on_message(void* self, const void*, size_t, void* data, size_t size,
                                 const ucp_am_recv_param_t* param);
  static void on_put(void* request, ucs_status_t status, void* self);
  void note(ucs_status_t status);
  bool reap(void* request);

  struct Outgoing {
    std::string bytes;
    void* request;
  };

  std::shared_ptr<Context> context_;
  ucp_worker_h worker_ = nullptr;
  ucp_ep_h endpoint_ = nullptr;
  int fd_ = -1;
  ucs_status_t failure_ = UCS_OK;
  std::vector<ucp_rkey_h> remotes_;
  std::deque<std::string> inbox_;
  std::deque<Outgoing> outbox_;
  std::deque<void*> flushes_;
  uint64_t flushed_ = 0;
};

}  // namespace pdxfer
