// Tells UCX's TCP transport which address of an interface to use.
//
// UCX has a setting for the interface and none for the address. It takes the first one, IPv4 before
// IPv6, which the peer may be unable to reach. From 1.20 it also refuses a peer unless its own copy
// of the routing table leads there through that interface. The copy is made once and has no
// multipath routes, and no route leads through `lo`, where routed hosts keep their address.
//
// So the functions with which the transport asks those questions are replaced. They answer as
// before, except on a thread that is inside one of pdxfer's calls: other users of UCX see no
// change.
#pragma once

#include <sys/socket.h>

#include <map>
#include <string>

namespace pdxfer {

struct TcpAddresses {
  // `numeric` has an IP address for each interface. With `any_route`, UCX leaves it to the kernel
  // to find a way to the peer.
  TcpAddresses(const std::map<std::string, std::string>& numeric, bool any_route);

  // While one exists, calls of UCX on its thread get these answers.
  class InUse {
   public:
    explicit InUse(const TcpAddresses& addresses);
    InUse(const InUse&) = delete;
    ~InUse();
  };

  std::map<std::string, sockaddr_storage> by_interface;
  const bool trusts_kernel_routes;
};

}  // namespace pdxfer
