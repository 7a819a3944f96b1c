#include "transfer/sender.h"

#include <thread>

namespace pdxfer {
namespace {

// Sends take turns by the batch, so these bound how long a small request waits behind a large one:
// about a millisecond for each. Every batch wakes decode, which makes smaller ones dear.
constexpr int64_t kCopyBatchBytes = 8 << 20, kPutBatchBytes = 4 << 20;
// A copied batch counts as no more than a put one, so that a GPU has the next queued.
constexpr int64_t kMostBytesInFlight = 3 * kPutBatchBytes;
// Each head of each row may become a put of its own, which UCX has to queue.
constexpr int64_t kMostPuts = 32 << 10;
constexpr int64_t kSampledRows = 4096;

// Judges by the request's first rows. Source ids that have yet to come count as lying apart.
bool has_long_runs(const Route& route, const Piece& piece, const Source& source,
                   const Extent& extent, int64_t run_bytes) {
  const int64_t start = extent.spans.at(piece.table).start;
  const int64_t end = std::min(extent.end(piece), start + kSampledRows);
  const int64_t bytes = (end - start) * piece.copy.token_bytes();
  if (bytes < run_bytes) return false;
  const SourceRows src(source, route.tables[piece.table], piece.copy.src, start, end);
  TensorCopy copy = piece.copy;
  copy.src = src.view();
  int64_t runs = 0;
  for_each_run({{&copy, 1}, src.blocks(), extent.dst_table(route, piece), start, end},
               [&](const Run&) { ++runs; });
  return bytes >= runs * run_bytes;
}

// By kind. Kinds are numbered in the order of their first pieces, and those stand for the rest.
std::vector<Lane> choose_lanes(const Route& route, std::span<const LaneRule> rules,
                               const Source& source, const Extent& extent) {
  std::vector<Lane> lanes;
  for (const Piece& piece : route.pieces) {
    if (size_t(piece.kind) < lanes.size()) continue;
    const auto& [lane, put_from] = rules[piece.kind];
    const bool puts = put_from && has_long_runs(route, piece, source, extent, *put_from);
    lanes.push_back(puts ? Lane::put : lane);
  }
  return lanes;
}

}  // namespace

Send::Send(const Route& route, std::span<const LaneRule> rules, std::shared_ptr<Source> from,
           Extent what)
    : source(std::move(from)),
      extent(std::move(what)),
      lanes(choose_lanes(route, rules, *source, extent)),
      began(route.layers()),
      ended(route.layers()),
      next_row(extent.piece_starts(route)) {
  for (size_t piece = 0; piece < next_row.size(); ++piece) {
    pieces_left += next_row[piece] < extent.end(route.pieces[piece]);
  }
  written = !pieces_left;
}

Sender::Sender(std::shared_ptr<Channel> channel, LinkParts parts, Executor& executor,
               std::vector<Remote> remotes, std::vector<LaneRule> rules, Frames frames)
    : Link(std::move(channel), std::move(parts), executor),
      remotes_(std::move(remotes)),
      rules_(std::move(rules)),
      frames_(frames) {
  for (size_t piece = 0; piece < route_.pieces.size(); ++piece) {
    first_piece_.resize(route_.pieces[piece].layer + 1, piece);
  }
  first_piece_.push_back(route_.pieces.size());
  // An empty notice is the greeting.
  batches_.emplace_back().notice.header.sequence = sequence_++;
}

// Decode may answer the last batch before the engine's thread has noted that it left. That thread
// takes the lock again and again, so waiting in line for it could last for as long as it is busy.
bool Sender::has_written(const Send& send) {
  while (!send.written && !std::unique_lock(advancing_, std::try_to_lock)) {
    std::this_thread::yield();
  }
  return send.written;
}

void Sender::start(std::shared_ptr<Send> send) {
  if (!send->pieces_left) return;
  sends_[send->extent.leg] = send;
  turns_.push_back(std::move(send));
}

void Sender::stop(uint64_t leg) {
  const auto found = sends_.find(leg);
  if (found == sends_.end()) return report(EventKind::stopped, leg);
  const std::shared_ptr<Send> send = found->second;
  send->stopping = true;
  settle(*send);
}

bool Sender::step() {
  bool worked = take_credits();
  worked |= start_batches();
  return advance_batches() || worked;
}

Urgency Sender::urgency() const {
  if (awaits_device_ || (!batches_.empty() && !batches_.back().dispatched)) return Urgency::polling;
  if (!batches_.empty() || !slot_holders_.empty()) return Urgency::imminent;
  return turns_.empty() ? Urgency::asleep : Urgency::napping;
}

bool Sender::take_credits() {
  std::deque<std::string>& inbox = channel_->inbox();
  if (inbox.empty()) return false;
  for (; !inbox.empty(); inbox.pop_front()) {
    const uint64_t count = parse_credit(inbox.front());
    require(count && count <= sequence_ - batches_.size(), "a credit counts notices:", count);
    if (!credited_) report(EventKind::connected);
    credited_ = std::max(credited_, count);
  }
  while (!slot_holders_.empty() && slot_holders_.front() < credited_) slot_holders_.pop_front();
  return true;
}

// A GPU gets the ready batches in one launch. It gets no more than half of the ring, or the bytes
// of one full batch, so that it has the next launch to work on while these travel. A CPU gets as
// many as the channel can move at a time.
bool Sender::start_batches() {
  fired_.clear();
  awaits_device_ = (last_served_ || !turns_.empty()) && device_is_full();
  if (awaits_device_) return false;
  int64_t count = 0, bytes = 0, frame_bytes = 0;
  while (plan_batch()) {
    ++count;
    bytes += batches_.back().bytes;
    frame_bytes += batches_.back().frame.bytes();
    const bool has_half_the_ring = frame_bytes && 2 * count >= ring_.slots;
    const bool is_enough =
        executor_.is_asynchronous() ? has_half_the_ring : count >= channel_->width();
    if (is_enough || 2 * bytes > kCopyBatchBytes) break;
  }
  if (!count) return false;
  submit(mapped_, Reuse::later);
  const Executor::Ticket ticket = gather(frame_bytes);
  checksummer_.finish();
  planned_.clear();
  for (auto batch = batches_.end() - count; batch != batches_.end(); ++batch) {
    batch->ticket = ticket;
  }
  return true;
}

// The requests of one forward pass share an event for each layer.
bool Sender::has_fired(uint64_t event) {
  const auto [answer, is_new] = fired_.try_emplace(event);
  if (is_new) answer->second = executor_.has_fired(event);
  return answer->second;
}

// Gives the next send that has something ready one batch, if decode and the ring have room for it.
bool Sender::plan_batch() {
  // Only now, so that it lines up behind the sends that were granted during its turn.
  if (last_served_) turns_.push_back(std::move(last_served_));
  if (sequence_ - credited_ >= kWindow || bytes_in_flight_ >= kMostBytesInFlight ||
      int64_t(slot_holders_.size()) == ring_.slots) {
    return false;
  }
  for (size_t tries = turns_.size(); tries > 0; --tries) {
    Batch batch{
        .send = std::move(turns_.front()), .notice = {}, .frame = next_frame(), .dispatched = {}};
    turns_.pop_front();
    Send& send = *batch.send;
    if (send.stopping) continue;

    batch.notice.header = {sequence_, send.extent.leg, batch.frame.slot()};
    if (!send.batches) send.busy_since = now();
    for (bool room = true; room; send.next_ready += room) {
      const std::optional<Source::Ready> ready = send.source->at(send.next_ready);
      if (!ready) break;
      if (size_t(ready->layer) >= route_.layers()) continue;
      if (ready->event && !has_fired(ready->event)) {
        awaits_device_ = true;
        break;
      }
      const size_t last = first_piece_[ready->layer + 1];
      for (size_t piece = first_piece_[ready->layer]; room && piece < last; ++piece) {
        room = fill(batch, piece, ready->end);
      }
    }
    if (batch.notice.entries.empty()) {
      turns_.push_back(batch.send);
      continue;
    }
    if (send.pieces_left) last_served_ = batch.send;

    if (batch.frame.bytes()) {
      slot_holders_.push_back(sequence_);
      ++slots_used_;
    }
    ++sequence_;
    ++send.batches;
    bytes_in_flight_ += std::min(batch.bytes, kPutBatchBytes);
    batches_.push_back(std::move(batch));
    return true;
  }
  return false;
}

Frame Sender::next_frame() const {
  const uint64_t slot = slots_used_ % ring_.slots;
  const std::optional<uint64_t>& ring = remotes_.back().mapped_at;
  const uint64_t address =
      ring ? *ring + slot * ring_.slot_bytes : frames_.address + slot * frames_.bytes;
  return {slot, address, channel_->direct_from()};
}

// Adds the rows of a piece that `tokens` computed tokens have made final. Returns false if some are
// left for the next batch.
bool Sender::fill(Batch& batch, size_t index, int64_t tokens) {
  Send& send = *batch.send;
  const Piece& piece = route_.pieces[index];
  const RouteTable& table = route_.tables[piece.table];
  const Lane lane = send.lanes[piece.kind];
  const int64_t start = send.next_row[index], last = send.extent.end(piece);
  const int64_t end =
      tokens == send.source->tokens() ? last : std::min(table.rows_ready(tokens), last);
  if (start >= end) return true;

  int64_t stop = std::min(end, start + rows_that_fit(batch, piece, lane));
  if (stop < end) {
    // Cut between blocks, unless not even one fits in a batch.
    const int64_t boundary = stop - stop % table.dst_block_rows;
    if (boundary <= start && !batch.notice.entries.empty()) return false;
    stop = boundary > start ? boundary : std::max(stop, start + 1);
  }
  if (!send.began[piece.layer]) send.began[piece.layer] = now();
  const SourceRows& src = planned_.emplace_back(*send.source, table, piece.copy.src, start, stop);
  std::vector<Entry>& entries = batch.notice.entries;
  entries.reserve(kMostEntries);  // They must not move, since their checksums are written later.
  entries.push_back({uint32_t(index), lane, uint32_t(start), uint32_t(stop), 0});
  write(batch, piece, src, entries.back());
  send.next_row[index] = stop;
  send.pieces_left -= stop == last;
  return stop == end;
}

int64_t Sender::rows_that_fit(const Batch& batch, const Piece& piece, Lane lane) const {
  if (batch.notice.entries.size() == kMostEntries) return 0;
  const int64_t all_heads = piece.copy.token_bytes();
  const int64_t room = (lane == Lane::put ? kPutBatchBytes : kCopyBatchBytes) - batch.bytes;
  const int64_t rows = std::max<int64_t>(room, 0) / all_heads;
  switch (lane) {
    case Lane::put:
      // A convolution state has thousands of heads, which are one run only if it is not cut.
      if (route_.tables[piece.table].is_state) return batch.puts < kMostPuts ? rows : 0;
      return std::min(rows, std::max<int64_t>(kMostPuts - batch.puts, 0) / piece.copy.heads);
    case Lane::packed:
      return std::min(rows, (frames_.bytes - batch.frame.bytes()) / all_heads);
    default:
      return rows;
  }
}

void Sender::write(Batch& batch, const Piece& piece, const SourceRows& rows, Entry& entry) {
  const Lane lane = entry.lane;
  const int64_t start = entry.start, end = entry.end;
  const BlockTable src = rows.blocks(), dst = batch.send->extent.dst_table(route_, piece);
  TensorCopy copy = piece.copy;
  copy.src = rows.view();
  const PoolRows summed{piece, copy.src, src, start, end};
  switch (lane) {
    case Lane::mapped: {
      const Remote& remote = remotes_[piece.dst_region];
      copy.dst.address += remote.mapped_at.value() - remote.address;
      mapped_.add(copy, src, dst, start, end, checksummer_.with_copy(entry.checksum, summed));
      break;
    }
    case Lane::put:
      checksummer_.add(entry.checksum, summed);
      for_each_run({{&copy, 1}, src, dst, start, end}, [&](const Run& run) {
        channel_->put(run, piece.src_region, piece.dst_region);
        ++batch.puts;
      });
      break;
    case Lane::packed:
      if (const auto staged = batch.frame.add(copy, copy.src, src, start, end)) {
        TensorCopy into_slot = copy;
        into_slot.dst = staged->view;
        gathered_.add(into_slot, src, staged->table, start, end,
                      checksummer_.with_copy(entry.checksum, summed));
      } else {
        checksummer_.add(entry.checksum, summed);
      }
      break;
  }
  const int64_t bytes = (end - start) * copy.token_bytes();
  batch.bytes += bytes;
  batch.send->bytes[size_t(lane)] += bytes;
}

Executor::Ticket Sender::gather(int64_t frame_bytes) {
  if (!remotes_.back().mapped_at) return submit(gathered_, channel_->slot_reuse());
  const double began = now();
  const Executor::Ticket ticket = submit(gathered_, stores_.choice());
  if (frame_bytes >= ring_.slot_bytes / 4) stores_.record((now() - began) / frame_bytes);
  return ticket;
}

// Moves batches on, in order. Each goes to the channel once its copies have finished.
bool Sender::advance_batches() {
  if (batches_.empty()) return false;
  const std::lock_guard lock(advancing_);
  bool worked = false;
  for (Batch& batch : batches_) {
    if (batch.dispatched) continue;
    if (executor_.finished() < batch.ticket) break;
    batch.dispatched = channel_->dispatch(batch.notice.pack(), std::move(batch.frame));
    worked = true;
  }
  worked |= channel_->move_frames();
  for (; !batches_.empty(); batches_.pop_front()) {
    const Batch& oldest = batches_.front();
    if (!oldest.dispatched || *oldest.dispatched > channel_->moved()) break;
    retire(oldest);
  }
  return worked;
}

void Sender::retire(const Batch& batch) {
  bytes_in_flight_ -= std::min(batch.bytes, kPutBatchBytes);
  if (Send* send = batch.send.get()) {
    const double time = now();
    for (const Entry& entry : batch.notice.entries) {
      send->ended[route_.pieces[entry.piece].layer] = time;
    }
    if (!--send->batches) send->busy_seconds += time - send->busy_since;
    settle(*send);
  }
}

// Forgets a send once nothing of it is on its way, and nothing more will be.
void Sender::settle(Send& send) {
  if (send.batches || (send.pieces_left && !send.stopping)) return;
  send.written = !send.pieces_left;
  if (send.stopping) report(EventKind::stopped, send.extent.leg);
  sends_.erase(send.extent.leg);
}

}  // namespace pdxfer
