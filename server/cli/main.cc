#include <cstdlib>
#include <iostream>
#include <string>

#include "CLI/CLI.hpp"
#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "proto/config_reader.h"
#include "proto/limits.h"
#include "proto/status.h"
#include "proto/text.h"
#include "server/cli/commands.h"
#include "server/cli/machine.h"

namespace paramd::cli {
namespace {

constexpr int kExitFailure = 1;
constexpr int kExitUsage = 2;

// Accepts 1e6 as well as 1000000.
std::string ToWholeNumber(const std::string& text) {
  ConfigValue value;
  value.set_string_value(text);
  if (const std::optional<int64_t> number = AsInteger(value)) return std::to_string(*number);
  throw CLI::ValidationError(Quote(text) + " is not a whole number");
}

std::string ToByteCount(const std::string& text) {
  if (const std::optional<int64_t> bytes = ParseBytes(text)) return std::to_string(*bytes);
  throw CLI::ValidationError(Quote(text) + " is not a size such as 512MiB or 8GiB");
}

void AddServeFlags(CLI::App& serve, ServeFlags& flags) {
  serve.add_option("--listen", flags.listen,
                   "HOST:PORT to listen on [this shard's entry in --peers, or 127.0.0.1:7070]");
  serve.add_option("--shard", flags.shard, "This shard's place in --peers, from 0")
      ->check(CLI::Range(0, kMaxShards - 1));
  serve.add_option("--peers", flags.peers, "HOST:PORT of every shard, in order, with commas");
  serve.add_option("--advertise", flags.advertise,
                   "HOST:PORT at which clients reach this shard [its entry in --peers]");
  serve
      .add_option("--data-dir", flags.data_dir,
                  "Folder for checkpoints and logs, which shards may share [none: jobs end with "
                  "the process]")
      ->type_name("DIR");
  serve
      .add_option("--memory-limit", flags.memory_limit_bytes,
                  "For weights, state, staging and snapshots, such as 8GiB [80% of the cgroup or "
                  "machine, or "
                  "90% of what is free on the GPU]")
      ->type_name("SIZE")
      ->transform(ToByteCount);
  serve.add_option("--device", flags.device, "Where weights live: cpu, cuda or cuda:N [cpu]");
  serve.add_option("--threads", flags.threads, "Threads that apply a step [the usable cores]")
      ->check(CLI::Range(1, 1024));
  serve.add_option("--instruction-set", flags.instruction_set,
                   "Such as AVX2, to make unlike machines give the same bits [the fastest]");
  serve.add_flag("--insecure", flags.insecure,
                 "Listen beyond loopback, where anyone who can connect can change every job");
  serve
      .add_option("--stall-timeout", flags.stall_timeout_seconds,
                  "Seconds that a stream may move nothing, or a call without a deadline wait [600]")
      ->check(CLI::Range(0.1, 1e9));
  serve
      .add_option("--stop-timeout", flags.stop_timeout_seconds,
                  "Seconds to go on after SIGTERM until the last checkpoints are published [120]")
      ->check(CLI::Range(0.0, 1e9));
  serve.add_option("--log-level", flags.log_level, "[info]")
      ->transform(CLI::IsMember({"debug", "info", "warning", "error"}, CLI::ignore_case));
  serve.add_option("--parent-pid", flags.parent_pid, "Stop when this parent process has gone");

  for (CLI::Option* option : serve.get_options()) {
    if (option == serve.get_help_ptr()) continue;
    option->envname("PARAMD_" + absl::AsciiStrToUpper(absl::StrReplaceAll(
                                    option->get_lnames().front(), {{"-", "_"}})));
  }
}

void AddClientFlags(CLI::App& command, ClientFlags& flags) {
  command.add_option("--address", flags.address, "HOST:PORT of any shard [127.0.0.1:7070]")
      ->envname("PARAMD_ADDRESS");
  command.add_option("--timeout", flags.timeout_seconds, "Seconds for each call [5]");
}

void AddRateFlags(CLI::App& lr, ClientFlags& flags, RateFlags& rates) {
  CLI::Option* job = lr.add_option("job", flags.job, "May be left out if there is only one");
  CLI::Option* step = lr.add_option("--step", rates.query.step, "The first step [the present one]")
                          ->transform(ToWholeNumber);
  CLI::Option* count =
      lr.add_option("--count", rates.query.count, "How many steps [1]")->transform(ToWholeNumber);
  lr.add_option("--group", rates.query.group, "Only this group");
  CLI::Option* config = lr.add_option("--config", rates.config_file,
                                      "Evaluate this JSON job configuration, without a server")
                            ->type_name("FILE")
                            ->excludes(job);
  lr.add_flag("--watch", rates.watch, "Print a line whenever the step or a rate changes")
      ->excludes(step, count, config);
  lr.add_flag("--json", flags.json, "Print JSON");
}

void AddCheckpointFlags(CLI::App& command, ClientFlags& flags, CheckpointFlags& wishes) {
  command.add_option("job", flags.job, "May be left out if there is only one");
  CLI::Option* tag =
      command.add_option("--tag", wishes.tag, "Name it, and keep it until it is deleted");
  CLI::Option* list = command.add_flag("--list", wishes.list, "List them instead")->excludes(tag);
  command.add_option("--delete", wishes.doomed, "Delete this one instead: an id, a tag or a step")
      ->type_name("WHICH")
      ->excludes(tag, list);
  command.add_flag("--json", flags.json, "Print JSON");
}

void AddExportFlags(CLI::App& command, ClientFlags& flags, ExportFlags& wishes) {
  ExportOptions& options = wishes.options;
  command.add_option("job", flags.job)->required();
  command.add_option("path", wishes.path, "A .safetensors file, or a folder")->required();
  command
      .add_option("--checkpoint", options.checkpoint,
                  "An id, a tag, a step or 'latest' [the live job]")
      ->type_name("WHICH");
  command.add_flag("--average", options.average, "The weight averages");
  command
      .add_option("--max-file-size", options.max_file_bytes, "Split into files of this size [4GiB]")
      ->type_name("SIZE")
      ->transform(ToByteCount);
  command.add_flag("--overwrite", options.overwrite, "Replace an earlier export");
  command.add_flag("--json", flags.json, "Print JSON");
}

absl::Status DeleteJob(const ClientFlags& flags) {
  PARAMD_ASSIGN_OR_RETURN(const Client client, flags.Connect());
  return client.DeleteJob(flags.job);
}

int Main(int argc, char** argv) {
  CLI::App app("A parameter server: it holds weights, applies gradients and serves the rate.",
               "paramd");
  app.set_version_flag("--version", "paramd " PARAMD_VERSION);
  app.require_subcommand(0, 1);
  ServeFlags serve_flags;
  ClientFlags flags;
  RateFlags rate_flags;
  CheckpointFlags checkpoint_flags;
  ExportFlags export_flags;

  CLI::App& serve = *app.add_subcommand("serve", "Run one shard");
  AddServeFlags(serve, serve_flags);
  CLI::App& status = *app.add_subcommand("status", "Show the shards and their jobs");
  status.add_option("job", flags.job, "Only this job");
  status.add_flag("--json", flags.json, "Print JSON");
  CLI::App& lr = *app.add_subcommand("lr", "Show a job's learning rates");
  AddRateFlags(lr, flags, rate_flags);
  CLI::App& checkpoint =
      *app.add_subcommand("checkpoint", "Take, list or delete a job's checkpoints");
  AddCheckpointFlags(checkpoint, flags, checkpoint_flags);
  CLI::App& exporting = *app.add_subcommand("export", "Write a job's weights as safetensors");
  AddExportFlags(exporting, flags, export_flags);
  CLI::App& remove =
      *app.add_subcommand("delete", "Delete a job, and its checkpoints that have no tag");
  remove.add_option("job", flags.job)->required();
  for (CLI::App* command : {&status, &lr, &checkpoint, &exporting, &remove})
    AddClientFlags(*command, flags);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kExitUsage;
  }
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return kExitUsage;
  }

  // gRPC's own log repeats, less clearly, what our errors say. Nothing else runs yet.
  setenv("GRPC_VERBOSITY", "NONE", /*replace=*/0);
  absl::Status outcome;
  if (serve.parsed()) outcome = Serve(serve_flags);
  if (status.parsed()) outcome = PrintStatus(flags);
  if (lr.parsed()) outcome = PrintRates(flags, rate_flags);
  if (checkpoint.parsed()) outcome = RunCheckpoint(flags, checkpoint_flags);
  if (exporting.parsed()) outcome = RunExport(flags, export_flags);
  if (remove.parsed()) outcome = DeleteJob(flags);
  if (outcome.ok()) return 0;
  std::cerr << "paramd: " << outcome.message() << '\n';
  return kExitFailure;
}

}  // namespace
}  // namespace paramd::cli

int main(int argc, char** argv) {
  try {
    return paramd::cli::Main(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "paramd: " << error.what() << '\n';
    return paramd::cli::kExitFailure;
  }
}
