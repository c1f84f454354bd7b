//===- StandIns.cpp - What LLVM's archives expect of the system -----------===//

#include <cstdint>
#include <cstdlib>
#include <unistd.h>

/// New in glibc 2.36.
extern "C" uint32_t arc4random() noexcept {
  uint32_t value = 0;
  if (getentropy(&value, sizeof value) != 0)
    std::abort();
  return value;
}

/// lld would load Polly only to link bitcode, which it is never given.
void getPollyPluginInfo() { std::abort(); }

/// Takes the place of registering a target that is never used.
extern "C" void modSkipTarget() {}
