// Prefill's end of a link: turns ready layers into copies and puts, then into notices.
#pragma once

#include <deque>
#include <unordered_map>

#include "transfer/link.h"
#include "transfer/source.h"
#include "transfer/store_trial.h"

namespace pdxfer {

// The lane of one kind of piece: `lane`, or put if a request's mean run has `put_from` bytes.
struct LaneRule {
  Lane lane;
  std::optional<int64_t> put_from;
};

// One request on one link.
struct Send {
  Send(const Route& route, std::span<const LaneRule> rules, std::shared_ptr<Source> from,
       Extent what);

  const std::shared_ptr<Source> source;
  const Extent extent;
  const std::vector<Lane> lanes;  // by the pieces' kind

  // For Python.
  std::atomic<bool> written = false;  // every byte has left the source
  LaneBytes bytes{};
  LayerTimes began, ended;
  std::atomic<double> busy_seconds = 0;

  // For the engine's thread.
  std::vector<int64_t> next_row;  // by piece
  size_t next_ready = 0;          // in the source's list of what is ready
  size_t pieces_left = 0;
  size_t batches = 0;  // those that are on their way
  double busy_since = 0;
  bool stopping = false;
};

// Decode's memory. The offset turns its addresses into ours, where we have it mapped.
struct Remote {
  uint64_t address;
  std::optional<uint64_t> mapped_at;
};

// Where frames are gathered: in the peer's ring if that is mapped, and else in slots at `address`.
// A frame has at most `bytes`, which may be less than a slot of the peer's holds.
struct Frames {
  uint64_t address;
  int64_t bytes;
};

class Sender final : public Link {
 public:
  // The last of `remotes` is the ring.
  Sender(std::shared_ptr<Channel> channel, LinkParts parts, Executor& executor,
         std::vector<Remote> remotes, std::vector<LaneRule> rules, Frames frames);

  // By the pieces' kind. Any thread may read them.
  std::span<const LaneRule> rules() const { return rules_; }

  // Whether every byte of a send has left its source. Any thread may ask.
  bool has_written(const Send& send);

  void start(std::shared_ptr<Send> send);
  void stop(uint64_t leg) override;
  bool step() override;
  Urgency urgency() const override;

 private:
  // Some ranges of one send, on their way: copied, then dispatched, then moved.
  struct Batch {
    std::shared_ptr<Send> send;
    Notice notice;
    Frame frame;
    int64_t bytes = 0, puts = 0;
    Executor::Ticket ticket = 0;
    std::optional<Channel::Ticket> dispatched;
  };

  bool take_credits();
  bool start_batches();
  bool plan_batch();
  Frame next_frame() const;
  bool has_fired(uint64_t event);
  bool fill(Batch& batch, size_t piece, int64_t tokens);
  int64_t rows_that_fit(const Batch& batch, const Piece& piece, Lane lane) const;
  void write(Batch& batch, const Piece& piece, const SourceRows& rows, Entry& entry);
  Executor::Ticket gather(int64_t frame_bytes);
  bool advance_batches();
  void retire(const Batch& batch);
  void settle(Send& send);

  const std::vector<Remote> remotes_;
  const std::vector<LaneRule> rules_;
  const Frames frames_;
  std::vector<size_t> first_piece_;  // by layer, and one more

  std::unordered_map<uint64_t, std::shared_ptr<Send>> sends_;
  std::deque<std::shared_ptr<Send>>
      turns_;  // sends with rows left, served round-robin by the batch
  std::shared_ptr<Send> last_served_;
  std::deque<Batch> batches_;
  PlanList mapped_, gathered_;
  std::deque<SourceRows> planned_;  // what those two borrow until they are submitted
  StoreTrial stores_;
  int64_t bytes_in_flight_ = 0;
  uint64_t sequence_ = 0, credited_ = 0, slots_used_ = 0;
  std::deque<uint64_t> slot_holders_;  // the sequence numbers of frames that decode still needs
  std::unordered_map<uint64_t, bool> fired_;  // what the device said of each event in this step
  bool awaits_device_ = false;
  std::mutex advancing_;  // held from before a batch leaves until its send knows of that
};

}  // namespace pdxfer
