// A few threads that help their caller through a list of jobs.
#pragma once

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <tuple>
#include <vector>

#include "cpu/cores.h"

namespace pdxfer {

class CopyThreads {
 public:
  explicit CopyThreads(int helpers) : size_(helpers) {}

  ~CopyThreads() {
    // A forked child has none of the helpers, and would wait for them for ever.
    if (getpid() != process_) std::ignore = helpers_.release();
  }

  // Calls job(0) to job(count - 1), and returns when all have. Several threads may call it at once.
  // The caller works too, so it never waits for a helper that has no core to run on.
  void run(size_t count, const std::function<void(size_t)>& job) {
    auto batch = std::make_shared<Batch>(job, count);
    if (count > 1 && size_ > 0 && getpid() == process_) helpers_->offer(batch, size_);
    batch->work();
    batch->wait();
  }

 private:
  struct Batch {
    Batch(const std::function<void(size_t)>& each, size_t jobs) : job(each), count(jobs) {}

    const std::function<void(size_t)>& job;
    const size_t count;
    const int callers_core = sched_getcpu();
    std::atomic<size_t> next = 0;
    std::atomic<uint32_t> done = 0;

    bool has_work() const { return next < count; }

    void work() {
      for (size_t index; (index = next++) < count;) {
        job(index);
        if (++done == count) done.notify_one();
      }
    }

    // The last jobs end within microseconds, which is less than it takes to sleep and wake.
    void wait() {
      for (int tries = 0; tries < 64 && done != count; ++tries) std::this_thread::yield();
      for (uint32_t seen; (seen = done) != count;) done.wait(seen);
    }
  };

  class Helpers {
   public:
    ~Helpers() {
      {
        std::lock_guard lock(mutex_);
        closing_ = true;
      }
      wake_.notify_all();
      for (std::thread& thread : threads_) thread.join();
    }

    // Wakes `count` threads for a batch, and starts those that are lacking.
    void offer(std::shared_ptr<Batch> batch, size_t count) {
      {
        std::lock_guard lock(mutex_);
        while (threads_.size() < count) threads_.emplace_back([this] { help(); });
        newest_ = std::move(batch);
        ++offers_;
      }
      wake_.notify_all();
    }

   private:
    void help() {
      pthread_setname_np(pthread_self(), "pdxfer-copy");
      std::unique_lock lock(mutex_);
      while (true) {
        wake_.wait(lock, [this] { return closing_ || (newest_ && newest_->has_work()); });
        if (closing_) return;
        std::shared_ptr<Batch> batch = newest_;
        const uint64_t seen = offers_;
        lock.unlock();
        if (sched_getcpu() == batch->callers_core) leave_this_core();
        batch->work();
        linger(seen);
        lock.lock();
      }
    }

    // The next batch of a long copy follows sooner than a thread can go to sleep and be woken.
    void linger(uint64_t seen) const {
      using Clock = std::chrono::steady_clock;
      const Clock::time_point until = Clock::now() + std::chrono::microseconds(150);
      while (offers_ == seen && Clock::now() < until) std::this_thread::yield();
    }

    std::mutex mutex_;
    std::condition_variable wake_;
    std::shared_ptr<Batch> newest_;
    std::vector<std::thread> threads_;
    std::atomic<uint64_t> offers_ = 0;
    bool closing_ = false;
  };

  const size_t size_;
  const pid_t process_ = getpid();
  std::unique_ptr<Helpers> helpers_ = std::make_unique<Helpers>();
};

}  // namespace pdxfer
