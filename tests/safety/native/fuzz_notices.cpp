// fuzz-notices SEED ROUNDS: feeds damaged notices to decode's parser, and runs the scatters that it
// accepts. Built with ASan and UBSan, which see any access outside a slot or a tensor.
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>

#include "cpu/cpu_executor.h"
#include "transfer/grant.h"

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

  // Only granted tokens are written or counted, each once, and complete means all of them.
  void check(const Grant& grant) {
    const int64_t size = route.tables[0].dst_block_rows;
    bool all_landed = true;
    for (size_t piece = 0; piece < tensors.size(); ++piece) {
      const TensorCopy& copy = route.pieces[piece].copy;
      for (int64_t token = 0; token < kBlocks * size; ++token) {
        const bool granted = token >= span().start && token < span().end;
        expect(landed[piece][token] <= granted, "a token is counted twice, or outside the grant");
        if (!granted) continue;
        all_landed &= landed[piece][token];
        for (int64_t head = 0; head < copy.heads; ++head) {
          const int64_t at = span().dst_ids[token / size] * copy.dst.block_stride +
                             token % size * copy.dst.token_stride + head * copy.dst.head_stride;
          std::fill_n(tensors[piece].begin() + at, copy.row_bytes, kCanary);
        }
      }
      expect(std::ranges::count(tensors[piece], kCanary) == std::ssize(tensors[piece]),
             "a byte outside the grant is written");
    }
    expect(grant.is_complete() == all_landed, "complete is not the same as landed");
  }

  Route route{};
  Ring ring;
  Extent extent{};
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

Outcome run_round(Executor& executor) {
  Scene scene;
  Grant grant(scene.route, scene.extent);
  PlanList scatters;
  try {
    for (int notices = 0; notices < 64 && !grant.is_complete(); ++notices) {
      std::string bytes = scene.next_notice().pack();
      while (!below(5)) damage(bytes);
      const Notice notice = Notice::parse(bytes, scene.route, scene.ring);
      grant.admit(notice, scene.route, uint64_t(scene.slots.at(notice.header.slot).data()),
                  scatters);
      scatters.submit(executor, below(2) ? Reuse::soon : Reuse::later);
      for (const Entry& entry : notice.entries) {
        grant.land(entry, scene.route.pieces[entry.piece]);
        for (auto token = entry.start; token < entry.end; ++token) {
          ++scene.landed[entry.piece].at(token);
        }
      }
    }
  } catch (const PeerFault&) {
    scene.check(grant);
    return Outcome::refused;
  }
  scene.check(grant);
  return grant.is_complete() ? Outcome::complete : Outcome::unfinished;
}

}  // namespace
}  // namespace pdxfer

int main(int count, char** arguments) {
  if (count != 3) return std::fputs("usage: fuzz-notices SEED ROUNDS\n", stderr), 2;
  pdxfer::generator.seed(std::atoll(arguments[1]));
  pdxfer::CpuExecutor executor(1);
  long outcomes[3] = {};
  for (long rounds = std::atol(arguments[2]); rounds--;)
    ++outcomes[int(pdxfer::run_round(executor))];
  std::printf("%ld complete, %ld refused, %ld unfinished\n", outcomes[0], outcomes[1], outcomes[2]);
}
