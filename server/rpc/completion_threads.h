#pragma once

#include <coroutine>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "grpcpp/completion_queue.h"

namespace paramd::server {

// The tag of an operation on the queue of CompletionThreads.
class Completion {
 public:
  // On one of those threads. It may destroy this object.
  virtual void OnComplete(bool ok) = 0;

 protected:
  ~Completion() = default;
};

// `co_await Operation([&](Completion* tag) { stream.Read(&buffer, tag); })` starts one of gRPC's
// operations, goes on in the thread that sees it end, and gives whether it succeeded.
template <class Start>
class Operation final : public Completion {
 public:
  explicit Operation(Start start) : start_(std::move(start)) {}

  bool await_ready() const { return false; }
  void await_suspend(std::coroutine_handle<> task) {
    task_ = task;
    // Another thread may destroy this object before start() has returned.
    const Start start = start_;
    start(static_cast<Completion*>(this));
  }
  bool await_resume() const { return ok_; }

 private:
  void OnComplete(bool ok) override {
    ok_ = ok;
    task_.resume();
  }

  Start start_;
  std::coroutine_handle<> task_;
  bool ok_ = false;
};

// A fixed number of threads that move all of a server's bytes, and go on with the tasks whose
// operations have ended. Handlers therefore run here, under the rule of Lane::kCalls: they never
// wait for a disk, and compute for milliseconds at most. Thread-safe.
//
// gRPC's callback API does the same with threads of its own. But in gRPC 1.51 these sleep for
// 100 ms after each idle second, and so would the calls of a worker whose steps are long.
class CompletionThreads {
 public:
  CompletionThreads(std::unique_ptr<grpc::ServerCompletionQueue> queue, int threads);
  ~CompletionThreads() { Stop(); }

  // Returns once the queue is empty. No operation may be started from here on.
  void Stop();

  grpc::ServerCompletionQueue& queue() const { return *queue_; }

 private:
  void Run() const;

  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::vector<std::jthread> threads_;
};

}  // namespace paramd::server
