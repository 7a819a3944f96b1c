// A UCX context, and memory registered with it.
#pragma once

#include <ucp/api/ucp.h>

#include <map>
#include <memory>
#include <stdexcept>
#include <string>

#include "ucx/spare_descriptors.h"
#include "ucx/tcp_addresses.h"

namespace pdxfer {

inline void check(ucs_status_t status, const char* doing) {
  if (status != UCS_OK) {
    throw std::runtime_error(std::string("UCX failed to ") + doing + ": " +
                             ucs_status_string(status));
  }
}

class Context {
 public:
  // `settings` are UCX's variables without their UCX_ prefix.
  Context(const std::map<std::string, std::string>& settings, TcpAddresses tcp_addresses);
  Context(const Context&) = delete;
  ~Context() { ucp_cleanup(handle_); }

  ucp_context_h handle() const { return handle_; }
  // Keep the result during any call in which UCX may open an interface or choose a way to a peer.
  TcpAddresses::InUse use_tcp_addresses() const { return TcpAddresses::InUse(tcp_addresses_); }
  // UCX's own listing of the transports and devices in use.
  std::string describe() const;
  void refill_spare_descriptors() const { spares_.refill(); }

 private:
  const TcpAddresses tcp_addresses_;
  const SpareDescriptors spares_;
  ucp_context_h handle_;
};

// Its owner keeps the memory itself alive.
class Registration {
 public:
  Registration(std::shared_ptr<Context> context, uint64_t address, uint64_t size, bool on_gpu);
  Registration(const Registration&) = delete;
  ~Registration() { ucp_mem_unmap(context_->handle(), handle_); }

  ucp_mem_h handle() const { return handle_; }
  ucs_memory_type_t memory_type() const { return memory_type_; }
  // What a peer needs to write here.
  std::string key() const;

 private:
  std::shared_ptr<Context> context_;
  ucs_memory_type_t memory_type_;
  ucp_mem_h handle_;
};

}  // namespace pdxfer
