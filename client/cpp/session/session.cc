#include "client/cpp/session/session.h"

#include <algorithm>
#include <utility>

#include "common/base/text.h"

namespace paramd::client {
namespace {

// Closing is a courtesy, and must not hold up a program that is on its way out.
constexpr absl::Duration kCloseTimeout = absl::Seconds(2);

ElementType ToElementType(WireType type) {
  if (type == WireType::kBfloat16) return ElementType::kBfloat16;
  return type == WireType::kFloat16 ? ElementType::kFloat16 : ElementType::kFloat32;
}

v1::RenewLeaseRequest RenewalOf(const std::string& job, const v1::OpenJobResponse& opened) {
  v1::RenewLeaseRequest request;
  request.set_job(job);
  *request.mutable_cursor() = opened.cursor();
  *request.mutable_membership() = opened.membership();
  return request;
}

}  // namespace

Session::Session(std::shared_ptr<const Cluster> cluster, std::string name,
                 const JobOptions& options, std::optional<CompressionOptions> compression,
                 const v1::OpenJobResponse& opened)
    : cluster(std::move(cluster)),
      name(std::move(name)),
      worker_id(opened.worker_id()),
      rank(opened.has_rank() ? std::optional(opened.rank()) : std::nullopt),
      created(opened.created()),
      opening_step(opened.step()),
      warnings(opened.warnings().begin(), opened.warnings().end()),
      bookmark(opened.has_bookmark() ? std::optional(opened.bookmark()) : std::nullopt),
      is_sync(opened.layout().spec().mode().has_synchronous()),
      waits_for_ranks(opened.layout().spec().mode().synchronous().max_workers() > 1),
      step_timeout(options.step_timeout),
      push_type(ToElementType(options.push_type)),
      pull_type(ToElementType(options.pull_type)),
      compression(std::move(compression)),
      tensors_step(opened.step()),
      rows_step(opened.step()),
      reads(opened.step(), opened.cursor().position()),
      lease_(this->cluster, RenewalOf(this->name, opened)),
      cursor_(opened.cursor()),
      layout_(std::make_shared<JobLayout>(opened.layout())) {
  writes.seen.set_position(opened.cursor().position());
  writes.seen.set_step(opened.step());
}

absl::Status Session::CheckNotClosed() const {
  PARAMD_RETURN_IF_ERROR(CheckNotForked());
  return closed_ ? Forbidden("this opening of job %s is closed", Quote(name)) : absl::OkStatus();
}

absl::Status Session::CheckOpen() const {
  PARAMD_RETURN_IF_ERROR(CheckNotClosed());
  return lease_.status();
}

absl::Status Session::Retry(const absl::Time& deadline,
                            const std::function<absl::Status()>& attempt) const {
  bool is_first = true;
  return cluster->Retry(deadline, [&] {
    if (!std::exchange(is_first, false)) {
      PARAMD_RETURN_IF_ERROR(CheckOpen());
      PARAMD_RETURN_IF_ERROR(lease_.Renew(deadline));
    }
    return attempt();
  });
}

absl::Status Session::RetryRead(absl::Time deadline,
                                const std::function<absl::Status()>& attempt) const {
  return cluster->Retry(deadline, [&] {
    PARAMD_RETURN_IF_ERROR(CheckOpen());
    return attempt();
  });
}

absl::Status Session::AskLeader(const char* method, const Message& request, Message& response,
                                absl::Duration extra) const {
  absl::Time deadline = cluster->Deadline();
  return Retry(deadline, [&] {
    const absl::Time began = absl::Now();
    absl::Status status = cluster->AskOnce(
        method, {{0, &request, &response}},
        {.deadline = deadline + extra, .expects_silence = extra > absl::ZeroDuration()});
    // Time spent in a wait that is long by design does not count against the retries.
    deadline += std::min(absl::Now() - began, extra);
    extra -= std::min(absl::Now() - began, extra);
    return status;
  });
}

v1::WriteId Session::IdOf(int64_t sequence) const {
  v1::WriteId id;
  id.set_worker_id(worker_id);
  id.set_sequence(sequence);
  return id;
}

v1::Cursor Session::cursor() const {
  const absl::MutexLock lock(&mu_);
  return cursor_;
}

void Session::AdvanceCursor(const v1::Cursor& cursor) {
  const absl::MutexLock lock(&mu_);
  cursor_.set_position(std::max(cursor_.position(), cursor.position()));
}

std::shared_ptr<const JobLayout> Session::layout() const {
  const absl::MutexLock lock(&mu_);
  return layout_;
}

absl::StatusOr<std::shared_ptr<const JobLayout>> Session::LayoutWith(
    const std::vector<const std::string*>& names) {
  PARAMD_RETURN_IF_ERROR(CheckOpen());
  std::shared_ptr<const JobLayout> known = layout();
  if (std::all_of(names.begin(), names.end(), [&](const auto* one) { return known->Has(*one); })) {
    return known;
  }
  PARAMD_RETURN_IF_ERROR(Refresh().status());
  return layout();
}

void Session::LearnLayout(const v1::JobLayout& layout) {
  const absl::MutexLock lock(&mu_);
  if (layout.revision() > layout_->message().revision()) {
    layout_ = std::make_shared<JobLayout>(layout);
  }
}

absl::StatusOr<v1::DescribeJobResponse> Session::Refresh(absl::Time latest, bool with_schema) {
  PARAMD_ASSIGN_OR_RETURN(auto request, NewRequest<v1::DescribeJobRequest>());
  request.set_state(with_schema);
  request.set_known_revision(layout()->message().revision());
  v1::DescribeJobResponse response;
  const absl::Time deadline = std::min(latest, cluster->Deadline());
  PARAMD_RETURN_IF_ERROR(RetryRead(deadline, [&] {
    return cluster->AskOnce("DescribeJob", {{0, &request, &response}}, {deadline});
  }));
  AdvanceCursor(response.cursor());
  LearnLayout(response.layout());
  return response;
}

absl::StatusOr<std::vector<std::string>> Session::TensorNames() {
  PARAMD_ASSIGN_OR_RETURN(const v1::DescribeJobResponse description, Refresh());
  PARAMD_ASSIGN_OR_RETURN(const auto layout, LayoutWith({}));
  std::vector<std::string> names;
  for (int i = 0; i < description.tensors_size(); ++i) {
    if (!description.tensors(i).awaits_values()) names.push_back(layout->spec().tensors(i).name());
  }
  return names;
}

void Session::Close() {
  lease_.End();
  absl::StatusOr<v1::CloseWorkerRequest> request = NewRequest<v1::CloseWorkerRequest>();
  if (!request.ok() || closed_.exchange(true)) return;
  request->set_worker_id(worker_id);
  v1::CloseWorkerResponse response;
  // Without the interrupt, which may not be fit to run in a destructor.
  const Interrupt none;
  GrpcCalls calls(none);
  const absl::Time deadline = absl::Now() + std::min(kCloseTimeout, cluster->timeout());
  calls.Ask(cluster->link(0), "CloseWorker", deadline, *request, response);
  for (auto kind = Calls::Event::kSent;
       kind != Calls::Event::kEnded && kind != Calls::Event::kTimedOut;) {
    kind = calls.Next(deadline)->kind;
  }
}

}  // namespace paramd::client
