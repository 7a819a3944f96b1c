#include "ucx/context.h"

#include <cstdio>

namespace pdxfer {

Context::Context(const std::map<std::string, std::string>& settings, TcpAddresses tcp_addresses)
    : tcp_addresses_(std::move(tcp_addresses)) {
  const auto addresses = use_tcp_addresses();
  ucp_config_t* raw;
  check(ucp_config_read(nullptr, nullptr, &raw), "read its configuration");
  std::unique_ptr<ucp_config_t, decltype(&ucp_config_release)> config(raw, ucp_config_release);
  for (const auto& [name, value] : settings) {
    check(ucp_config_modify(raw, name.c_str(), value.c_str()), ("set " + name).c_str());
  }
  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED;
  params.features = UCP_FEATURE_RMA | UCP_FEATURE_AM | UCP_FEATURE_WAKEUP;
  params.mt_workers_shared = 1;
  // The library may be older than the headers. Nothing newer than it is used, so say its version.
  unsigned major, minor, release;
  ucp_get_version(&major, &minor, &release);
  check(ucp_init_version(major, minor, &params, raw, &handle_), "start");
}

std::string Context::describe() const {
  char* buffer = nullptr;
  size_t size = 0;
  FILE* stream = open_memstream(&buffer, &size);
  if (!stream) throw std::bad_alloc();
  ucp_context_print_info(handle_, stream);
  std::fclose(stream);
  std::string text(buffer, size);
  std::free(buffer);
  return text;
}

Registration::Registration(std::shared_ptr<Context> context, uint64_t address, uint64_t size,
                           bool on_gpu)
    : context_(std::move(context)),
      memory_type_(on_gpu ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST) {
  ucp_mem_map_params_t params{};
  params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
  params.address = reinterpret_cast<void*>(address);
  params.length = size;
  params.memory_type = memory_type_;
  check(ucp_mem_map(context_->handle(), &params, &handle_), "register memory");
}

std::string Registration::key() const {
  void* buffer;
  size_t size;
  check(ucp_rkey_pack(context_->handle(), handle_, &buffer, &size), "pack a memory key");
  std::string packed(static_cast<char*>(buffer), size);
  ucp_rkey_buffer_release(buffer);
  return packed;
}

}  // namespace pdxfer
