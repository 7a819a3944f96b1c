#include "transfer/receiver.h"

namespace pdxfer {
namespace {

bool uses(const Notice& notice, Lane lane) {
  return std::any_of(notice.entries.begin(), notice.entries.end(),
                     [lane](const Entry& entry) { return entry.lane == lane; });
}

}  // namespace

void Receiver::start(std::shared_ptr<Grant> grant) {
  if (!grant->is_complete()) grants_[grant->extent.leg] = grant;
}

void Receiver::stop(uint64_t leg) {
  grants_.erase(leg);
  for (Admitted& admitted : awaiting_frames_) {
    if (admitted.notice.header.leg != leg) continue;
    channel_->revoke(admitted.frame);
    admitted.scatters = {};
    admitted.grant = nullptr;
  }
  stoppings_.push_back({leg, last_ticket_});
}

bool Receiver::step() {
  sort_inbox();
  bool worked = admit_arrived();
  worked |= channel_->move_frames();
  worked |= scatter_frames();
  return finish_copies() || worked;
}

Urgency Receiver::urgency() const {
  if (!landings_.empty() || !stoppings_.empty()) return Urgency::polling;
  if (has_whole_frame()) return Urgency::polling;  // The device is full.
  return in_stream_ || !awaiting_frames_.empty() ? Urgency::imminent : Urgency::asleep;
}

void Receiver::sort_inbox() {
  for (std::deque<std::string>& inbox = channel_->inbox(); !inbox.empty(); inbox.pop_front()) {
    Notice notice = Notice::parse(inbox.front(), route_, ring_);
    const uint64_t sequence = notice.header.sequence;
    require(
        sequence >= admitted_ && sequence < credited_ + kWindow && !arrived_[sequence % kWindow],
        "a notice is repeated or outside the window:", sequence);
    arrived_[sequence % kWindow] = std::move(notice);
  }
}

// Checks the notices in their order, and tells the channel where each one's frame may go.
bool Receiver::admit_arrived() {
  const uint64_t before = admitted_;
  while (std::optional<Notice> notice = std::exchange(arrived_[admitted_ % kWindow], {})) {
    if (!admitted_++) report(EventKind::connected);
    const uint64_t slot = notice->header.slot;
    Frame frame(slot, ring_address_ + slot * ring_.slot_bytes, channel_->direct_from());
    std::shared_ptr<Grant> grant;
    PlanList scatters;
    if (const auto found = grants_.find(notice->header.leg); found != grants_.end()) {
      grant = found->second;
      grant->admit(*notice, route_, frame, scatters);
    } else {
      frame.keep_in_slot(notice->frame_bytes(route_));
    }
    awaiting_frames_.push_back({std::move(*notice), std::move(grant), std::move(scatters),
                                channel_->expect(std::move(frame))});
  }
  return admitted_ > before;
}

bool Receiver::has_whole_frame() const {
  return !awaiting_frames_.empty() && awaiting_frames_.front().frame <= channel_->moved();
}

// A GPU scatters all the frames that have arrived in one launch. A CPU takes as many as the channel
// brings at a time, so that their slots are free again early.
bool Receiver::scatter_frames() {
  if (!has_whole_frame() || device_is_full()) return false;
  const size_t first = landings_.size();
  const size_t most = executor_.is_asynchronous() ? kWindow : channel_->width();
  bool card_wrote = false;
  for (; has_whole_frame() && landings_.size() - first < most; awaiting_frames_.pop_front()) {
    auto& [notice, grant, scatters, frame] = awaiting_frames_.front();
    card_wrote |=
        grant && (uses(notice, Lane::put) || (ring_on_gpu_ && uses(notice, Lane::packed)));
    scatters_.take(scatters);
    landings_.push_back({std::move(notice), std::move(grant), 0});
  }
  if (card_wrote) executor_.admit_remote_writes();
  const Executor::Ticket ticket = submit(scatters_, Reuse::later);
  for (size_t at = first; at < landings_.size(); ++at) landings_[at].ticket = ticket;
  return true;
}

bool Receiver::finish_copies() {
  if (landings_.empty() && stoppings_.empty()) return false;
  const Executor::Ticket done = executor_.finished();
  bool worked = false, frees_slot = false;
  for (; !landings_.empty() && landings_.front().ticket <= done; landings_.pop_front()) {
    const auto& [notice, grant, ticket] = landings_.front();
    if (grant && grants_.contains(notice.header.leg)) land(notice, *grant);
    frees_slot |= uses(notice, Lane::packed);
    in_stream_ = (frees_slot || uses(notice, Lane::put)) && grant && !grant->is_complete();
    ++finished_;
    worked = true;
  }
  // Each credit wakes prefill, so one goes only when prefill may need it.
  if (worked && (frees_slot || !credited_ || finished_ - credited_ >= kWindow / 2)) {
    channel_->send(pack_credit(credited_ = finished_));
  }
  for (; !stoppings_.empty() && stoppings_.front().ticket <= done; stoppings_.pop_front()) {
    report(EventKind::stopped, stoppings_.front().leg);
    worked = true;
  }
  return worked;
}

void Receiver::land(const Notice& notice, Grant& grant) {
  const uint64_t leg = grant.extent.leg;
  // The sums are of the pool's blocks, after every write of this notice, so they also show bytes
  // that went astray on this side.
  std::array<uint64_t, kMostEntries> sums;
  for (size_t at = 0; at < notice.entries.size(); ++at) {
    const Entry& entry = notice.entries[at];
    const Piece& piece = route_.pieces[entry.piece];
    const BlockTable blocks = grant.extent.dst_table(route_, piece);
    checksummer_.add(sums[at], {piece, piece.copy.dst, blocks, entry.start, entry.end});
  }
  checksummer_.finish();
  bool wanted = false;
  for (size_t at = 0; at < notice.entries.size(); ++at) {
    const Entry& entry = notice.entries[at];
    if (entry.checksum != sums[at]) {
      grants_.erase(leg);
      return report(EventKind::corrupt, leg, entry.piece);
    }
    wanted |= grant.land(entry, route_.pieces[entry.piece]);
  }
  if (wanted) report(EventKind::landed, leg);
  if (grant.is_complete()) grants_.erase(leg);
}

}  // namespace pdxfer
