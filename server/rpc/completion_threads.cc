#include "server/rpc/completion_threads.h"

#include <pthread.h>

namespace paramd::server {

CompletionThreads::CompletionThreads(std::unique_ptr<grpc::ServerCompletionQueue> queue,
                                     int threads)
    : queue_(std::move(queue)) {
  for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Run(); });
}

void CompletionThreads::Stop() {
  if (threads_.empty()) return;
  queue_->Shutdown();
  threads_.clear();
}

void CompletionThreads::Run() const {
  pthread_setname_np(pthread_self(), "network");
  void* tag = nullptr;
  bool ok = false;
  if (!queue_->Next(&tag, &ok)) return;
  // An operation that ends at once, as most small ones do, then stays here and wakes no thread.
  while (queue_->DoThenAsyncNext([&] { static_cast<Completion*>(tag)->OnComplete(ok); }, &tag, &ok,
                                 gpr_inf_future(GPR_CLOCK_MONOTONIC)) ==
         grpc::CompletionQueue::GOT_EVENT) {
  }
}

}  // namespace paramd::server
