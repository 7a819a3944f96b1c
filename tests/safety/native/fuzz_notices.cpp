// fuzz-notices SEED ROUNDS: feeds damaged notices to decode's parser, and damaged streams to its
// end of a link over sockets. Built with ASan and UBSan, which see any access outside a slot or a
// tensor.
#include <sys/socket.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>

#include "cpu/cpu_executor.h"
#include "transfer/receiver.h"
#include "transfer/socket_channel.h"

namespace pdxfer {
namespace {

constexpr int64_t kBlocks = 12;
constexpr char kCanary = 'c', kFrame = 'f';

std::mt19937_64 generator;
uint64_t below(uint64_t bound) { return generator() % bound; }

void expect(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "%s\n", what);
  std::abort();
}

// A random pool, ring and grant on decode's side.
struct Scene {
  Scene() : ring{int64_t(1 + below(4)), int64_t(256 << below(4))} {
    const int64_t size = route.tables.emplace_back().dst_block_rows = 1 + below(8);
    for (int64_t layer = 0, pieces = 1 + below(4); pieces--; layer += below(2)) {
      const int64_t heads = 1 + below(3), row = 1 + below(70);
      const std::vector<char>& tensor = tensors.emplace_back(kBlocks * size * heads * row, kCanary);
      Piece piece{};
      const bool head_major = below(2);
      piece.copy.dst = {uint64_t(tensor.data()), size * heads * row, head_major ? row : heads * row,
                        head_major ? size * row : row};
      piece.copy.heads = heads, piece.copy.row_bytes = row, piece.layer = layer;
      route.pieces.push_back(piece);
    }
    std::vector<int64_t> ids(kBlocks);
    std::iota(ids.begin(), ids.end(), 0);
    std::shuffle(ids.begin(), ids.end(), generator);
    const int64_t end = 1 + below(6 * size);
    extent.spans = {
        {{ids.begin(), ids.begin() + (end + size - 1) / size}, int64_t(below(end)), end}};
    slots.assign(ring.slots, std::vector<char>(ring.slot_bytes, kFrame));
    landed.assign(tensors.size(), std::vector<int>(kBlocks * size));
  }

  const Span& span() const { return extent.spans[0]; }

  // What an honest prefill could send next.
  Notice next_notice() const {
    Notice notice;
    notice.header.slot = below(ring.slots);
    int64_t room = ring.slot_bytes;
    for (uint32_t piece = 0; piece < route.pieces.size(); ++piece) {
      const int64_t start = span().start + std::reduce(landed[piece].begin(), landed[piece].end());
      if (start == span().end) continue;
      Entry entry{};
      entry.piece = piece, entry.lane = below(4) ? Lane::packed : Lane(below(kLanes));
      entry.start = start, entry.end = start + 1 + below(span().end - start);
      const int64_t bytes = Dense::slot_bytes(route.pieces[piece].copy, entry.end - entry.start);
      if (bytes > room && below(8)) continue;  // and now and then one that does not fit
      room -= bytes;
      notice.entries.push_back(entry);
    }
    return notice;
  }

  void count(const Notice& notice) {
    for (const Entry& entry : notice.entries) {
      for (auto token = entry.start; token < entry.end; ++token) ++landed[entry.piece].at(token);
    }
  }

  // Paints the granted rows of a piece over, and returns how many of their bytes had been written.
  int64_t repaint(size_t piece) {
    const int64_t size = route.tables[0].dst_block_rows;
    const TensorCopy& copy = route.pieces[piece].copy;
    int64_t written = 0;
    for (int64_t token = span().start; token < span().end; ++token) {
      for (int64_t head = 0; head < copy.heads; ++head) {
        const auto row = tensors[piece].begin() +
                         span().dst_ids[token / size] * copy.dst.block_stride +
                         token % size * copy.dst.token_stride + head * copy.dst.head_stride;
        written += std::count(row, row + copy.row_bytes, kFrame);
        std::fill_n(row, copy.row_bytes, kCanary);
      }
    }
    return written;
  }

  bool is_untouched() const {
    return std::ranges::all_of(tensors, [](const std::vector<char>& tensor) {
      return std::ranges::count(tensor, kCanary) == std::ssize(tensor);
    });
  }

  // Only granted tokens are written or counted, each once, and complete means all of them.
  void check(const Grant& grant) {
    const int64_t size = route.tables[0].dst_block_rows;
    bool all_landed = true;
    for (size_t piece = 0; piece < tensors.size(); ++piece) {
      for (int64_t token = 0; token < kBlocks * size; ++token) {
        const bool granted = token >= span().start && token < span().end;
        expect(landed[piece][token] <= granted, "a token is counted twice, or outside the grant");
        all_landed &= landed[piece][token] == granted;
      }
      repaint(piece);
    }
    expect(is_untouched(), "a byte outside the grant is written");
    expect(grant.is_complete() == all_landed, "complete is not the same as landed");
  }

  Route route{};
  Ring ring;
  Extent extent{};
  uint64_t notices = 0;
  std::vector<std::vector<char>> tensors, slots;
  std::vector<std::vector<int>> landed;  // by piece and token
};

void damage(std::string& bytes) {
  constexpr uint32_t kEdges[] = {0, 1, 2, 3, 4, 64, 0x7fffffff, 0x80000000, 0xffffffff};
  if (bytes.size() < 4) return;
  const size_t word = below(bytes.size() / 4) * 4;
  switch (below(6)) {
    case 0:
      bytes[below(bytes.size())] ^= 1 << below(8);
      break;
    case 1:
      std::memcpy(&bytes[word], &kEdges[below(std::size(kEdges))], 4);
      break;
    case 2:
      bytes.resize(below(bytes.size() + 30));
      break;
    case 3:  // the last entry again, once or too often
      for (int copies = below(8) ? 1 : 300; copies-- && bytes.size() >= sizeof(Entry);) {
        bytes += bytes.substr(bytes.size() - sizeof(Entry));
      }
      break;
    default:
      bytes[word] += below(9) - 4;
  }
}

enum class Outcome { complete, refused, unfinished };

Outcome parse_round(Executor& executor) {
  Scene scene;
  Grant grant(scene.route, scene.extent);
  PlanList scatters;
  try {
    for (int notices = 0; notices < 64 && !grant.is_complete(); ++notices) {
      std::string bytes = scene.next_notice().pack();
      while (!below(5)) damage(bytes);
      const Notice notice = Notice::parse(bytes, scene.route, scene.ring);
      const uint64_t slot = notice.header.slot;
      Frame frame(slot, uint64_t(scene.slots.at(slot).data()), std::nullopt);
      grant.admit(notice, scene.route, frame, scatters);
      scatters.submit(executor, below(2) ? Reuse::soon : Reuse::later);
      for (const Entry& entry : notice.entries) grant.land(entry, scene.route.pieces[entry.piece]);
      scene.count(notice);
    }
  } catch (const PeerFault&) {
    scene.check(grant);
    return Outcome::refused;
  }
  scene.check(grant);
  return grant.is_complete() ? Outcome::complete : Outcome::unfinished;
}

// What a prefill writes on each socket in order to fill the scene's grant.
std::vector<std::string> honest_streams(Scene& scene, size_t sockets) {
  std::vector<std::string> streams(sockets);
  for (uint64_t sequence = 0; sequence < kWindow; ++sequence) {
    Notice notice = scene.next_notice();
    for (Entry& entry : notice.entries) entry.lane = Lane::packed;
    while (notice.frame_bytes(scene.route) > scene.ring.slot_bytes) notice.entries.pop_back();
    if (notice.entries.empty()) continue;
    notice.header.sequence = scene.notices++;
    scene.count(notice);
    const std::string bytes = notice.pack();
    const uint32_t length = bytes.size();
    streams[0].append(reinterpret_cast<const char*>(&length), sizeof length).append(bytes);
    streams[1 + notice.header.slot % (sockets - 1)].append(notice.frame_bytes(scene.route), kFrame);
  }
  return streams;
}

// A real Receiver gets those streams in shreds, perhaps damaged. Its grant may be revoked at any
// moment, which is usually in the middle of a frame.
Outcome socket_round(Executor& executor, const std::shared_ptr<SocketThreads>& threads) {
  Scene scene;
  std::vector<std::string> streams = honest_streams(scene, 2 + below(3));
  const bool is_damaged = below(2);
  for (int times = is_damaged ? 1 + below(3) : 0; times--;) damage(streams[0]);

  std::vector<int> ours, theirs;
  for (int pair[2]; ours.size() < streams.size(); theirs.push_back(pair[1])) {
    expect(!socketpair(AF_UNIX, SOCK_STREAM, 0, pair), "there are no sockets");
    ours.push_back(pair[0]);
  }
  const auto direct_from = below(4) ? std::optional<int64_t>(1 + below(100)) : std::nullopt;
  std::vector<char> ring(scene.ring.slots * scene.ring.slot_bytes);
  Receiver receiver(std::make_shared<SocketChannel>(ours, threads, direct_from),
                    {scene.route, scene.ring, SumKind::none, {}}, executor, uint64_t(ring.data()),
                    false);
  const auto grant = std::make_shared<Grant>(scene.route, scene.extent);
  receiver.start(grant);

  bool is_refused = false, is_revoked = false;
  const auto repaint = [&] {
    int64_t missing = 0;
    for (size_t piece = 0; piece < scene.tensors.size(); ++piece) {
      const int64_t rows = scene.span().end - scene.span().start;
      missing += rows * scene.route.pieces[piece].copy.token_bytes() - scene.repaint(piece);
    }
    expect(is_damaged || !grant->is_complete() || !missing, "complete is not the same as landed");
  };
  try {
    while (!std::ranges::all_of(streams, &std::string::empty)) {
      const size_t at = below(streams.size());
      const size_t size = std::min<size_t>(1 + below(600), streams[at].size());
      // After damage, decode may have stopped reading a socket. What does not fit is dropped.
      send(theirs[at], streams[at].data(), size, MSG_DONTWAIT);
      streams[at].erase(0, size);
      while (receiver.channel().progress() | receiver.step()) continue;
      if (!is_revoked && !below(100)) {
        receiver.stop(scene.extent.leg);
        repaint();
        is_revoked = true;
      }
    }
  } catch (const PeerFault&) {
    is_refused = true;
  }
  for (int fd : theirs) close(fd);
  if (!is_revoked) repaint();
  expect(scene.is_untouched(), "a byte is written outside the grant, or after its end");
  expect(is_damaged || !is_refused, "an honest stream is refused");
  expect(is_damaged || receiver.channel().moved() == scene.notices, "an honest frame is not read");
  if (is_refused) return Outcome::refused;
  return grant->is_complete() ? Outcome::complete : Outcome::unfinished;
}

}  // namespace
}  // namespace pdxfer

int main(int count, char** arguments) {
  if (count != 3) return std::fputs("usage: fuzz-notices SEED ROUNDS\n", stderr), 2;
  pdxfer::generator.seed(std::atoll(arguments[1]));
  pdxfer::CpuExecutor executor(1);
  const auto threads = std::make_shared<pdxfer::SocketThreads>(2);
  for (const bool over_sockets : {false, true}) {
    long outcomes[3] = {};
    for (long rounds = std::atol(arguments[2]); rounds--;) {
      ++outcomes[int(over_sockets ? pdxfer::socket_round(executor, threads)
                                  : pdxfer::parse_round(executor))];
    }
    std::printf("%s: %ld complete, %ld refused, %ld unfinished\n",
                over_sockets ? "sockets" : "notices", outcomes[0], outcomes[1], outcomes[2]);
  }
}
