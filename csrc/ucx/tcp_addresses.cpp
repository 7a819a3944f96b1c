#include "ucx/tcp_addresses.h"

#include <netdb.h>
#include <netinet/in.h>
#include <ucs/type/status.h>
#include <uct/api/uct.h>

#include <mutex>

#include "ucx/imports.h"

namespace pdxfer {
namespace {

thread_local const TcpAddresses* in_use = nullptr;

ucs_status_t (*ucx_get_address)(const char*, sa_family_t, sockaddr*, sockaddr*);
int (*ucx_is_active)(const char*, sa_family_t);
int (*ucx_route_exists)(int, const sockaddr*, int*);  // what UCX 1.20 asks
int (*ucx_is_best_route)(int, const sockaddr*);       // and what later ones do

const sockaddr_storage* chosen_for(const char* interface) {
  if (!in_use || !interface) return nullptr;
  const auto found = in_use->by_interface.find(interface);
  return found == in_use->by_interface.end() ? nullptr : &found->second;
}

bool skips_route_check() { return in_use && in_use->trusts_kernel_routes; }

// The family that UCX prefers is ignored. So is the netmask, which the transport never reads.
ucs_status_t get_address(const char* interface, sa_family_t family, sockaddr* address,
                         sockaddr* netmask) {
  const sockaddr_storage* chosen = chosen_for(interface);
  if (!chosen) return ucx_get_address(interface, family, address, netmask);
  const size_t size = chosen->ss_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  if (address) std::memcpy(address, chosen, size);
  return UCS_OK;
}

// UCX would pass over an interface that has only link-local addresses.
int is_active(const char* interface, sa_family_t family) {
  return chosen_for(interface) || ucx_is_active(interface, family);
}

int route_exists(int interface, const sockaddr* peer, int* prefix_length) {
  return skips_route_check() || ucx_route_exists(interface, peer, prefix_length);
}

int is_best_route(int interface, const sockaddr* peer) {
  return skips_route_check() || ucx_is_best_route(interface, peer);
}

// TCP is the only transport in libuct that asks. The RDMA transports are in a library of their own.
void replace_functions() {
  const Imports transports(uct_query_components);
  transports.redirect("ucs_netif_get_addr", get_address, ucx_get_address);
  transports.redirect("ucs_netif_is_active", is_active, ucx_is_active);
  transports.redirect("ucs_netlink_route_exists", route_exists, ucx_route_exists);
  transports.redirect("ucs_netlink_is_best_route", is_best_route, ucx_is_best_route);
}

sockaddr_storage parse(const std::string& numeric) {
  addrinfo hints{}, *found;
  hints.ai_flags = AI_NUMERICHOST;
  if (const int error = getaddrinfo(numeric.c_str(), nullptr, &hints, &found)) {
    throw std::runtime_error("UCX cannot use the address " + numeric + ": " + gai_strerror(error));
  }
  sockaddr_storage address{};
  std::memcpy(&address, found->ai_addr, found->ai_addrlen);
  freeaddrinfo(found);
  return address;
}

}  // namespace

TcpAddresses::TcpAddresses(const std::map<std::string, std::string>& numeric, bool any_route)
    : trusts_kernel_routes(any_route) {
  static std::once_flag replaced;
  std::call_once(replaced, replace_functions);
  for (const auto& [interface, address] : numeric) by_interface[interface] = parse(address);
}

TcpAddresses::InUse::InUse(const TcpAddresses& addresses) { in_use = &addresses; }
TcpAddresses::InUse::~InUse() { in_use = nullptr; }

}  // namespace pdxfer
