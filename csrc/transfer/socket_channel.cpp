#include "transfer/socket_channel.h"

#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <unistd.h>

#include <system_error>
#include <utility>

#include "transfer/notice.h"

namespace pdxfer {
namespace {

// Far more than piles up before a peer that keeps to the window and reads its messages.
constexpr size_t kMostUnsentBytes = 1 << 20;
constexpr size_t kReadBytes = 16 << 10;
// It stands for the end of the stream, which has no errno of its own.
constexpr int kEnded = ECONNRESET;

using Length = uint32_t;

[[noreturn]] void fail(int error, const char* doing) {
  throw std::system_error(error, std::generic_category(), std::string("Cannot ") + doing);
}

// sendfile() has no MSG_NOSIGNAL, and a program may have asked to be ended by the signal.
int block_sigpipe() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGPIPE);
  return pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

int pending_error(int fd) {
  int error = 0;
  socklen_t size = sizeof error;
  getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &size);
  return error ? error : kEnded;
}

bool would_wait(ssize_t result) { return result < 0 && errno == EAGAIN; }

}  // namespace

SocketChannel::SocketChannel(const std::vector<int>& fds, std::shared_ptr<SocketThreads> threads,
                             std::optional<int64_t> direct_from, std::optional<SlotFile> slot_file)
    : sockets_(fds.begin(), fds.end()),
      threads_(std::move(threads)),
      width_(std::max<int64_t>(std::min(threads_->count, std::ssize(fds) - 1), 1)),
      direct_from_(fds.size() > 1 ? direct_from : std::nullopt),
      slot_file_(slot_file),
      epoll_fd_(epoll_create1(EPOLL_CLOEXEC)) {
  for (Socket& socket : sockets_) {
    epoll_event event{.events = EPOLLIN | EPOLLET, .data = {.ptr = &socket}};
    if (epoll_fd_ < 0 || fcntl(socket.fd, F_SETFL, O_NONBLOCK) < 0 ||
        epoll_ctl(epoll_fd_, EPOLL_CTL_ADD, socket.fd, &event) < 0) {
      const int error = errno;
      close();
      fail(error, "watch a socket");
    }
  }
}

void SocketChannel::close() {
  for (const Socket& socket : std::exchange(sockets_, {})) {
    shutdown(socket.fd, SHUT_RDWR);  // A forked child may have a copy of the descriptor.
    ::close(socket.fd);
  }
  if (epoll_fd_ >= 0) ::close(std::exchange(epoll_fd_, -1));
  passages_.clear();
  threads_.reset();
}

bool SocketChannel::progress() {
  poll_sockets();
  const bool wrote = write_messages();
  return read_messages() || wrote;
}

bool SocketChannel::arm() {
  const Socket& messages = sockets_[0];
  return !messages.readable && (unsent_.empty() || !messages.writable) && next_passages().empty();
}

void SocketChannel::poll_sockets() {
  std::array<epoll_event, 16> events;
  const int count = epoll_wait(epoll_fd_, events.data(), events.size(), 0);
  for (const epoll_event& event : std::span(events.data(), std::max(count, 0))) {
    Socket& socket = *static_cast<Socket*>(event.data.ptr);
    // No call may be due on a socket whose last frame is stuck in the kernel.
    if (event.events & EPOLLERR) fail(pending_error(socket.fd), "keep a connection");
    // After a hang-up, the next call on the socket tells of it.
    socket.readable |= bool(event.events & ~EPOLLOUT);
    if (!socket.writable && event.events & ~EPOLLIN) set_writable(socket, true);
  }
}

// Only a full socket is watched for room. A Unix socket reports it whenever the peer has read,
// which would wake the engine for nothing.
void SocketChannel::set_writable(Socket& socket, bool writable) {
  socket.writable = writable;
  epoll_event event{.events = EPOLLIN | EPOLLET, .data = {.ptr = &socket}};
  if (!writable) event.events |= EPOLLOUT;
  epoll_ctl(epoll_fd_, EPOLL_CTL_MOD, socket.fd, &event);
}

bool SocketChannel::read_messages() {
  Socket& socket = sockets_[0];
  if (!socket.readable) return false;
  std::array<char, kReadBytes> buffer;
  const ssize_t count = recv(socket.fd, buffer.data(), buffer.size(), MSG_DONTWAIT);
  if (would_wait(count)) return socket.readable = false;
  if (count <= 0) fail(count ? errno : kEnded, "receive");
  unparsed_.append(buffer.data(), count);

  size_t at = 0;
  for (Length length; unparsed_.size() - at >= sizeof length; at += sizeof length + length) {
    std::memcpy(&length, &unparsed_[at], sizeof length);
    require(length <= Notice::kMostBytes, "a message has the impossible size", length);
    if (unparsed_.size() - at - sizeof length < length) break;
    inbox_.push_back(unparsed_.substr(at + sizeof length, length));
  }
  unparsed_.erase(0, at);
  return true;
}

void SocketChannel::send(std::string message) {
  const Length length = message.size();
  unsent_.append(reinterpret_cast<const char*>(&length), sizeof length).append(message);
  require(unsent_.size() <= kMostUnsentBytes, "it leaves messages unread, bytes:", unsent_.size());
  write_messages();
}

bool SocketChannel::write_messages() {
  Socket& socket = sockets_[0];
  if (unsent_.empty() || !socket.writable) return false;
  const ssize_t count =
      ::send(socket.fd, unsent_.data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (would_wait(count)) return set_writable(socket, false), false;
  if (count < 0) fail(errno, "send");
  unsent_.erase(0, count);
  return true;
}

void SocketChannel::put(const Run&, size_t, size_t) {
  throw std::logic_error("A socket takes no puts");
}

Channel::Ticket SocketChannel::dispatch(std::string notice, Frame frame) {
  send(std::move(notice));
  return enqueue(std::move(frame), true);
}

Channel::Ticket SocketChannel::expect(Frame frame) { return enqueue(std::move(frame), false); }

Channel::Ticket SocketChannel::enqueue(Frame frame, bool is_outgoing) {
  const int64_t bytes = sockets_.size() > 1 ? frame.bytes() : 0;
  passages_.push_back({std::move(frame), is_outgoing, bytes});
  return moved_ + passages_.size();
}

void SocketChannel::revoke(Ticket ticket) {
  if (ticket <= moved_) return;
  Frame& frame = passages_[ticket - moved_ - 1].frame;
  frame.keep_in_slot(frame.bytes());
}

// The threads have all finished when this returns. So between two calls nothing touches a frame's
// memory, and revoking one needs neither a lock nor a wait.
bool SocketChannel::move_frames() {
  const std::vector<Passage*> next = next_passages();
  if (!next.empty()) threads_->helpers.run(next.size(), [&](size_t index) { move(*next[index]); });
  for (const Passage* passage : next) {
    if (passage->error) fail(passage->error, passage->is_outgoing ? "send" : "receive");
  }
  const Ticket before = moved_;
  for (; !passages_.empty() && !passages_.front().bytes_left; passages_.pop_front()) ++moved_;
  return !next.empty() || moved_ > before;
}

SocketChannel::Socket& SocketChannel::socket_of(const Passage& passage) {
  return sockets_[1 + passage.frame.slot() % (sockets_.size() - 1)];
}

// The oldest frames that are next on their sockets, and whose sockets are ready.
std::vector<SocketChannel::Passage*> SocketChannel::next_passages() {
  std::vector<Passage*> next;
  uint64_t seen = 0;  // a bit for each socket
  for (Passage& passage : passages_) {
    if (!passage.bytes_left) continue;
    const Socket& socket = socket_of(passage);
    const uint64_t bit = uint64_t(1) << (&socket - sockets_.data());
    if (std::exchange(seen, seen | bit) & bit) continue;
    if (passage.is_outgoing ? socket.writable : socket.readable) next.push_back(&passage);
    if (std::ssize(next) == width_) break;
  }
  return next;
}

// Makes one system call for what is left of a frame. It runs on any thread, so it does not throw.
void SocketChannel::move(Passage& passage) {
  Socket& socket = socket_of(passage);
  const ssize_t count = slot_file_ && passage.frame.is_all_in_slot()
                            ? send_slot(socket.fd, passage)
                            : copy_parts(socket.fd, passage);
  if (count > 0) {
    passage.bytes_left -= count;
  } else if (count < 0 && errno == EINTR) {
    return;  // A signal interrupts sendfile() even though it does not wait.
  } else if (!would_wait(count)) {
    passage.error = count ? errno : kEnded;
  } else if (passage.is_outgoing) {
    set_writable(socket, false);
  } else {
    socket.readable = false;
  }
}

// The kernel copies nothing here, and reads the pages when it comes to them. That is safe for a
// slot, which is not written again until decode has had all of it. It would not be for a block of
// the pool, which an abort may free at any moment.
ssize_t SocketChannel::send_slot(int fd, const Passage& passage) const {
  [[maybe_unused]] thread_local const int blocked = block_sigpipe();
  off_t offset = passage.frame.address() - slot_file_->address + passage.bytes_moved();
  return sendfile(fd, slot_file_->fd, &offset, passage.bytes_left);
}

ssize_t SocketChannel::copy_parts(int fd, const Passage& passage) {
  std::array<iovec, IOV_MAX> parts;
  msghdr message{};
  message.msg_iov = parts.data();
  size_t skipped = passage.bytes_moved();
  for (const iovec& part : passage.frame.parts()) {
    if (skipped >= part.iov_len) {
      skipped -= part.iov_len;
      continue;
    }
    parts[message.msg_iovlen] = {static_cast<char*>(part.iov_base) + skipped,
                                 part.iov_len - skipped};
    skipped = 0;
    if (++message.msg_iovlen == parts.size()) break;
  }
  return passage.is_outgoing ? sendmsg(fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL)
                             : recvmsg(fd, &message, MSG_DONTWAIT);
}

}  // namespace pdxfer
