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
  stoppings_.push_back({leg, last_ticket_});
}

bool Receiver::step() {
  sort_inbox();
  const bool worked = admit_arrived();
  return finish_copies() || worked;
}

Urgency Receiver::urgency() const {
  if (!landings_.empty() || !stoppings_.empty()) return Urgency::polling;
  if (arrived_[admitted_ % kWindow]) return Urgency::polling;  // The device is full.
  return in_stream_ ? Urgency::imminent : Urgency::asleep;
}

void Receiver::sort_inbox() {
  for (std::deque<std::string>& inbox = connection_->inbox(); !inbox.empty(); inbox.pop_front()) {
    Notice notice = Notice::parse(inbox.front(), route_, ring_);
    const uint64_t sequence = notice.header.sequence;
    require(
        sequence >= admitted_ && sequence < credited_ + kWindow && !arrived_[sequence % kWindow],
        "a notice is repeated or outside the window:", sequence);
    arrived_[sequence % kWindow] = std::move(notice);
  }
}

// A GPU scatters all the frames that have arrived in one launch.
bool Receiver::admit_arrived() {
  if (!arrived_[admitted_ % kWindow] || device_is_full()) return false;
  const size_t first = landings_.size();
  bool card_wrote = false;
  do {
    Notice notice = *std::exchange(arrived_[admitted_ % kWindow], std::nullopt);
    if (!admitted_++) report(EventKind::connected);
    std::shared_ptr<Grant> grant;
    if (const auto found = grants_.find(notice.header.leg); found != grants_.end()) {
      grant = found->second;
      card_wrote |= uses(notice, Lane::put) || (ring_on_gpu_ && uses(notice, Lane::packed));
      grant->admit(notice, route_, ring_address_ + notice.header.slot * ring_.slot_bytes,
                   scatters_);
    }
    landings_.push_back({std::move(notice), std::move(grant), 0});
  } while (executor_.is_asynchronous() && arrived_[admitted_ % kWindow]);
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
    connection_->send(pack_credit(credited_ = finished_));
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
