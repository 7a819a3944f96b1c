#include "ucx/connection.h"

#include <array>
#include <chrono>

namespace pdxfer {
namespace {

constexpr unsigned kMessageId = 0;
// Far more than a peer that keeps to the window ever has in flight.
constexpr size_t kMostMessageBytes = 64 << 10, kMostUnreadMessages = 1024;
constexpr auto kCloseLimit = std::chrono::seconds(1);

void* started(ucs_status_ptr_t request, const char* doing) {
  if (UCS_PTR_IS_ERR(request)) check(UCS_PTR_STATUS(request), doing);
  return request;
}

}  // namespace

Connection::Connection(std::shared_ptr<Context> context) : context_(std::move(context)) {
  const auto addresses = context_->use_tcp_addresses();
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  check(ucp_worker_create(context_->handle(), &params, &worker_), "create a worker");

  ucp_am_handler_param_t handler{};
  handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                       UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS;
  handler.id = kMessageId;
  handler.cb = on_message;
  handler.arg = this;
  handler.flags = UCP_AM_FLAG_WHOLE_MSG;
  note(ucp_worker_set_am_recv_handler(worker_, &handler));
  note(ucp_worker_get_efd(worker_, &fd_));
  if (failure_ != UCS_OK) close();
  check(failure_, "set up a worker");
}

std::string Connection::address() const {
  ucp_worker_attr_t attributes{};
  attributes.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS;
  check(ucp_worker_query(worker_, &attributes), "tell its address");
  std::string packed(reinterpret_cast<char*>(attributes.address), attributes.address_length);
  ucp_worker_release_address(worker_, attributes.address);
  return packed;
}

void Connection::connect(const std::string& address) {
  const auto addresses = context_->use_tcp_addresses();
  ucp_ep_params_t params{};
  params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.address = reinterpret_cast<const ucp_address_t*>(address.data());
  params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  params.err_handler.arg = this;
  params.err_handler.cb = [](void* self, ucp_ep_h, ucs_status_t status) {
    static_cast<Connection*>(self)->note(status);
  };
  check(ucp_ep_create(worker_, &params, &endpoint_), "reach the peer");
}

std::vector<std::pair<std::string, std::string>> Connection::transports() const {
  std::array<ucp_transport_entry_t, 64> entries;  // as many as an endpoint can have
  ucp_ep_attr_t attributes{};
  attributes.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS;
  attributes.transports = {entries.data(), entries.size(), sizeof entries[0]};
  check(ucp_ep_query(endpoint_, &attributes), "tell its transports");
  std::vector<std::pair<std::string, std::string>> found;
  for (const auto& entry : std::span(entries.data(), attributes.transports.num_entries)) {
    found.emplace_back(entry.transport_name, entry.device_name);
  }
  return found;
}

size_t Connection::add_remote(const std::string& key) {
  ucp_rkey_h remote = nullptr;
  if (!key.empty()) {
    check(ucp_ep_rkey_unpack(endpoint_, key.data(), &remote), "unpack the peer's memory key");
  }
  remotes_.push_back(remote);
  return remotes_.size() - 1;
}

void Connection::close() {
  if (!worker_) return;
  if (endpoint_) {
    const auto addresses = context_->use_tcp_addresses();
    ucp_request_param_t params{};
    params.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
    params.flags = UCP_EP_CLOSE_FLAG_FORCE;
    void* closing = ucp_ep_close_nbx(endpoint_, &params);
    const auto deadline = std::chrono::steady_clock::now() + kCloseLimit;
    bool closed = !UCS_PTR_IS_PTR(closing);
    // Cancelled operations give back their requests only as the worker makes progress.
    while ((ucp_worker_progress(worker_) || !closed) &&
           std::chrono::steady_clock::now() < deadline) {
      closed = closed || reap(closing);
    }
    if (!closed) ucp_request_free(closing);
  }
  for (void* request : flushes_) {
    if (request) ucp_request_free(request);
  }
  for (Outgoing& message : outbox_) {
    if (message.request) ucp_request_free(message.request);
  }
  for (ucp_rkey_h remote : remotes_) {
    if (remote) ucp_rkey_destroy(remote);
  }
  ucp_worker_destroy(worker_);
  worker_ = nullptr;
  context_->refill_spare_descriptors();
  context_.reset();
}

void Connection::send(std::string message) {
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  params.flags = UCP_AM_SEND_FLAG_EAGER;
  params.memory_type = UCS_MEMORY_TYPE_HOST;
  Outgoing& kept = outbox_.emplace_back(Outgoing{std::move(message), nullptr});
  kept.request = started(ucp_am_send_nbx(endpoint_, kMessageId, nullptr, 0, kept.bytes.data(),
                                         kept.bytes.size(), &params),
                         "send");
}

void Connection::put(const Run& run, const Registration& local, size_t remote) {
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                        UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FIELD_MEMORY_TYPE |
                        UCP_OP_ATTR_FLAG_MULTI_SEND;
  params.cb.send = on_put;
  params.user_data = this;
  params.memh = local.handle();
  params.memory_type = local.memory_type();
  started(ucp_put_nbx(endpoint_, reinterpret_cast<void*>(run.src), run.bytes, run.dst,
                      remotes_[remote], &params),
          "put");
}

uint64_t Connection::flush() {
  ucp_request_param_t params{};
  flushes_.push_back(started(ucp_ep_flush_nbx(endpoint_, &params), "flush"));
  return flushed_ + flushes_.size();
}

bool Connection::progress() {
  // UCX chooses its ways to the peer again when the peer's first message arrives.
  const auto addresses = context_->use_tcp_addresses();
  bool moved = ucp_worker_progress(worker_);
  while (!outbox_.empty() && reap(outbox_.front().request)) outbox_.pop_front();
  for (; !flushes_.empty() && reap(flushes_.front()); moved = true) {
    flushes_.pop_front();
    if (failure_ == UCS_OK) ++flushed_;
  }
  check(failure_, "keep the connection");
  return moved;
}

bool Connection::arm() {
  const ucs_status_t status = ucp_worker_arm(worker_);
  if (status != UCS_ERR_BUSY) check(status, "wait for events");
  return status == UCS_OK;
}

ucs_status_t Connection::on_message(void* argument, const void*, size_t, void* data, size_t size,
                                    const ucp_am_recv_param_t* param) {
  auto* self = static_cast<Connection*>(argument);
  if ((param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) || size > kMostMessageBytes ||
      self->inbox_.size() >= kMostUnreadMessages) {
    self->note(UCS_ERR_EXCEEDS_LIMIT);
  } else {
    self->inbox_.emplace_back(static_cast<char*>(data), size);
  }
  return UCS_OK;
}

void Connection::on_put(void* request, ucs_status_t status, void* self) {
  static_cast<Connection*>(self)->note(status);
  ucp_request_free(request);
}

void Connection::note(ucs_status_t status) {
  if (failure_ == UCS_OK) failure_ = status;
}

// Frees a request that is complete. Null is one that completed at once.
bool Connection::reap(void* request) {
  if (!request) return true;
  const ucs_status_t status = ucp_request_check_status(request);
  if (status == UCS_INPROGRESS) return false;
  note(status);
  ucp_request_free(request);
  return true;
}

}  // namespace pdxfer
