#pragma once

namespace paramd::cli {

// Raises the limit on open files as far as the system allows. Linking this also makes every
// listener of the program turn connections away near that limit; see descriptors.cc.
void RaiseDescriptorLimit();

}  // namespace paramd::cli
