// A channel over connected stream sockets, through which a peer can write nothing by itself.
//
// The first socket carries notices and credits, each after its length as a uint32. The others carry
// nothing but the bytes of frames, and a frame takes the one that its slot's number picks. A notice
// leaves ahead of its frame, so decode has checked it against the grant before it reads a byte of
// the frame. Where prefill has mapped decode's ring, there is only the first socket.
#pragma once

#include <sys/types.h>

#include <memory>

#include "cpu/copy_threads.h"
#include "transfer/channel.h"

namespace pdxfer {

// Serves several sockets at once. The channels of one engine share these threads.
struct SocketThreads {
  // `threads` counts the engine's own.
  explicit SocketThreads(int threads) : count(threads), helpers(threads - 1) {}

  const int64_t count;
  CopyThreads helpers;
};

// Prefill's slots, where they are the mapping of a file. Its owner keeps the descriptor open.
struct SlotFile {
  int fd;
  uint64_t address;
};

class SocketChannel final : public Channel {
 public:
  // Takes over the descriptors. Without `direct_from`, every frame passes through its slot.
  SocketChannel(const std::vector<int>& fds, std::shared_ptr<SocketThreads> threads,
                std::optional<int64_t> direct_from,
                std::optional<SlotFile> slot_file = std::nullopt);
  SocketChannel(const SocketChannel&) = delete;
  ~SocketChannel() override { close(); }

  bool progress() override;
  bool arm() override;
  int fd() const override { return epoll_fd_; }
  void close() override;

  void send(std::string message) override;
  std::deque<std::string>& inbox() override { return inbox_; }

  std::optional<int64_t> direct_from() const override { return direct_from_; }
  Reuse slot_reuse() const override { return slot_file_ ? Reuse::later : Reuse::soon; }
  int64_t width() const override { return width_; }

  void put(const Run& run, size_t src_region, size_t dst_region) override;
  Ticket dispatch(std::string notice, Frame frame) override;
  Ticket expect(Frame frame) override;
  void revoke(Ticket ticket) override;
  bool move_frames() override;
  Ticket moved() const override { return moved_; }

 private:
  // The two flags are cleared when the kernel has no more to give or take, and epoll sets them.
  struct Socket {
    int fd;
    bool readable = true, writable = true;
  };

  // A frame on its way.
  struct Passage {
    Frame frame;
    bool is_outgoing;
    int64_t bytes_left;
    int error = 0;

    int64_t bytes_moved() const { return frame.bytes() - bytes_left; }
  };

  void poll_sockets();
  void set_writable(Socket& socket, bool writable);
  bool read_messages();
  bool write_messages();
  Ticket enqueue(Frame frame, bool is_outgoing);
  Socket& socket_of(const Passage& passage);
  std::vector<Passage*> next_passages();
  void move(Passage& passage);
  ssize_t send_slot(int fd, const Passage& passage) const;
  static ssize_t copy_parts(int fd, const Passage& passage);

  std::vector<Socket> sockets_;
  std::shared_ptr<SocketThreads> threads_;
  const int64_t width_;
  const std::optional<int64_t> direct_from_;
  const std::optional<SlotFile> slot_file_;
  int epoll_fd_ = -1;
  std::string unparsed_, unsent_;
  std::deque<std::string> inbox_;
  std::deque<Passage> passages_;  // the frames after `moved_`, in the order of their tickets
  Ticket moved_ = 0;
};

}  // namespace pdxfer
