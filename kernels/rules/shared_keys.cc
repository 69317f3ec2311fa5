#include "kernels/rules/shared_keys.h"

#include <string_view>

namespace paramd::kernels {

SharedKeys::SharedKeys(KeyReader& keys, Clipping own) {
  const auto read_clip = [&](std::string_view key, Clipping::Kind kind) {
    return Clipping{kind, keys.Number(key, 0, Range::AtLeast(0))};
  };
  for (const Clipping& candidate :
       {own, read_clip("clipvalue", Clipping::kValue), read_clip("clipnorm", Clipping::kNorm),
        read_clip("global_clipnorm", Clipping::kGlobalNorm)}) {
    if (candidate.bound == 0) continue;
    keys.Require(clipping.kind == Clipping::kOff,
                 "only one of 'clipvalue', 'clipnorm', 'global_clipnorm' and 'max_grad_norm' may "
                 "be above 0");
    clipping = candidate;
  }

  const std::string_view kind = keys.Choice("average", {"none", "ema", "thinc"});
  // Read whatever the kind, because Keras configurations hold them even with the average off.
  const double ema_momentum = keys.Number("ema_momentum", 0.99, Range::Closed(0, 1));
  const int64_t ema_overwrite_every = keys.Integer("ema_overwrite_frequency", 0, 0);
  const double max_decay = keys.Number("max_decay", 0.9999, Range::Closed(0, 1));
  keys.Require(kind == "ema" || ema_overwrite_every == 0,
               "'ema_overwrite_frequency' needs the average 'ema'");
  if (kind == "ema") {
    average = Average::kEma;
    momentum = ema_momentum;
    overwrite_every = ema_overwrite_every;
  } else if (kind == "thinc") {
    average = Average::kThinc;
    momentum = max_decay;
  }
}

}  // namespace paramd::kernels
