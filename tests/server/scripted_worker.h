#pragma once

#include <cstdint>

namespace sfi {

// The first token of a prompt tells the scripted worker what to do with the request.
enum Script : int32_t {
  kAnswer,           // max_tokens times 'a', each with as many top logprobs as were asked for
  kOneTokenAndWait,  // until it is cancelled
  kFail,             // as after NaN logits
  kCrash,            // the process exits
};

// While a file of this name is in the model's folder, the worker fails to start.
inline constexpr const char* kRefuseToStart = "refuse";
// While this one is, the worker finds no GPU.
inline constexpr const char* kNoGpu = "no-gpu";

}  // namespace sfi
