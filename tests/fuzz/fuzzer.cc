// libFuzzer's entry points. `--target=NAME` chooses the target: libFuzzer leaves flags with two dashes alone.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <span>

#include "tests/fuzz/targets.h"

namespace {

const sfi::fuzz::Target* chosen = nullptr;

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  for (const sfi::fuzz::Target& target : sfi::fuzz::kTargets) {
    for (const char* argument : std::span(*argv, *argc)) {
      if (argument == std::string("--target=") + target.name) chosen = &target;
    }
  }
  if (chosen != nullptr) return 0;
  static_cast<void>(std::fputs("give --target=NAME, where NAME is a folder in tests/fuzz/inputs\n", stderr));
  std::exit(EXIT_FAILURE);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  chosen->run({reinterpret_cast<const char*>(data), size});
  return 0;
}
