// `paramd checkpoint` and `paramd export`.

#include <unistd.h>

#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "nlohmann/json.hpp"
#include "server/cli/commands.h"
#include "server/cli/table.h"

namespace paramd::cli {
namespace {

using Json = nlohmann::ordered_json;

// Shows on stderr that long work goes on: in place on a terminal, and as a line now and then in a
// log.
class ProgressLine {
 public:
  ~ProgressLine() {
    if (is_terminal_ && shown_) std::cerr << "\r\033[K";
  }

  void Show(const std::string& text) {
    if (absl::Now() < next_) return;
    next_ = absl::Now() + (is_terminal_ ? absl::Milliseconds(200) : absl::Seconds(5));
    shown_ = true;
    std::cerr << (is_terminal_ ? "\r\033[K" + text : text + "\n") << std::flush;
  }

 private:
  const bool is_terminal_ = isatty(STDERR_FILENO) != 0;
  absl::Time next_ = absl::Now() + absl::Seconds(1);
  bool shown_ = false;
};

void PrintJson(const Json& json) {
  std::cout << json.dump(2, ' ', false, Json::error_handler_t::replace) << '\n';
}

Json TextOrNull(const std::string& text) { return text.empty() ? Json() : Json(text); }

std::string TimeOf(const CheckpointInfo& checkpoint) {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%SZ", checkpoint.created, absl::UTCTimeZone());
}

Json ToJson(const CheckpointInfo& checkpoint) {
  return {{"job", checkpoint.job},
          {"id", checkpoint.id},
          {"step", checkpoint.step},
          {"tag", checkpoint.tag},
          {"created", TimeOf(checkpoint)},
          {"bytes", checkpoint.bytes},
          {"shards", checkpoint.shards},
          {"damage", checkpoint.damage},
          {"base_bytes", checkpoint.base_bytes}};
}

absl::Status PrintList(const Client& client, const std::string& job, bool as_json) {
  PARAMD_ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> checkpoints,
                          client.ListCheckpoints(job));
  Json json = Json::array();
  TableRows rows = {{"ID", "STEP", "TAG", "SIZE", "SHARDS", "STATE"}};
  for (const CheckpointInfo& one : checkpoints) {
    json.push_back(ToJson(one));
    rows.push_back({one.id, absl::StrCat(one.step), one.tag.empty() ? "-" : one.tag,
                    FormatBytes(one.bytes), absl::StrCat(one.shards),
                    one.damage.empty() ? "ok" : "damaged: " + one.damage});
  }
  if (as_json) {
    PrintJson(json);
  } else if (checkpoints.empty()) {
    std::cout << "no checkpoints\n";
  } else {
    PrintTable(rows, "", std::cout);
  }
  return absl::OkStatus();
}

absl::StatusOr<CheckpointInfo> TakeCheckpoint(const ClientFlags& flags, const std::string& job,
                                              const std::string& tag) {
  ProgressLine line;
  const absl::Time start = absl::Now();
  const auto show_time = [&] {
    line.Show(
        absl::StrCat("the shards are writing: ", absl::ToInt64Seconds(absl::Now() - start), " s"));
    return absl::OkStatus();
  };
  PARAMD_ASSIGN_OR_RETURN(const Client client, flags.Connect(show_time));
  PARAMD_ASSIGN_OR_RETURN(
      const Job observer,
      client.OpenJob(job, {.role = Role::kObserver, .step_timeout = absl::InfiniteDuration()}));
  return observer.Checkpoint(tag);
}

}  // namespace

absl::Status RunCheckpoint(const ClientFlags& flags, const CheckpointFlags& asked) {
  PARAMD_ASSIGN_OR_RETURN(const Client client, flags.Connect());
  PARAMD_ASSIGN_OR_RETURN(const std::string job, flags.ChooseJob(client));
  if (asked.list) return PrintList(client, job, flags.json);
  if (asked.to_delete) return client.DeleteCheckpoint(job, *asked.to_delete);
  PARAMD_ASSIGN_OR_RETURN(const CheckpointInfo taken, TakeCheckpoint(flags, job, asked.tag));
  if (flags.json) {
    PrintJson(ToJson(taken));
  } else {
    std::cout << "checkpoint " << taken.id << " holds step " << taken.step << " in "
              << FormatBytes(taken.bytes) << '\n';
  }
  return absl::OkStatus();
}

absl::Status RunExport(const ClientFlags& flags, const ExportFlags& asked) {
  PARAMD_ASSIGN_OR_RETURN(const Client client, flags.Connect());
  Exported exported;
  {
    ProgressLine line;
    ExportOptions options = asked.options;
    options.progress = [&](int64_t done, int64_t total) {
      line.Show(absl::StrCat("exported ", FormatBytes(done), " of ", FormatBytes(total)));
    };
    PARAMD_ASSIGN_OR_RETURN(exported, client.Export(flags.job, asked.path, options));
  }
  if (flags.json) {
    PrintJson({{"step", exported.step},
               {"last_step", exported.last_step},
               {"bytes", exported.bytes},
               {"files", exported.files},
               {"cursor", TextOrNull(exported.cursor)},
               {"since", TextOrNull(exported.since)},
               {"reset", TextOrNull(NameOf(exported.reset))}});
    return absl::OkStatus();
  }
  std::cout << (exported.since.empty() ? "exported step " : "exported the changes up to step ")
            << exported.step << ", " << FormatBytes(exported.bytes) << ", to\n";
  for (const std::string& file : exported.files) std::cout << "  " << file << '\n';
  return absl::OkStatus();
}

}  // namespace paramd::cli
