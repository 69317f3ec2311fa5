#include <iostream>

#include "server/cli/commands.h"

namespace paramd::cli {

absl::Status AcceptLoss(const ClientFlags& flags) {
  PARAMD_ASSIGN_OR_RETURN(const Client client, flags.Connect());
  PARAMD_ASSIGN_OR_RETURN(const AcceptedLoss loss, client.AcceptLoss(flags.job));
  if (flags.json) {
    std::cout << absl::StrFormat("{\"step\": %d, \"steps_lost\": %d}\n", loss.step,
                                 loss.steps_lost);
  } else {
    std::cout << absl::StrFormat("job %s goes on from step %d, and has lost %s\n", Quote(flags.job),
                                 loss.step, Count(loss.steps_lost, "acknowledged step"));
  }
  return absl::OkStatus();
}

}  // namespace paramd::cli
