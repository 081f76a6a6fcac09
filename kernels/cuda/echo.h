#pragma once

#include <cstdint>

#include "kernels/common/echo.h"
#include "kernels/cuda/device_views.h"

namespace sfi::cuda {

inline constexpr int32_t kEchoWarpTokens = 512;  // each warp of the scan keeps its best matches among this many tokens

// The occurrences of one of a row's latest phrases.
struct PhraseCount {
  uint32_t count;
  uint32_t latest_end;
  uint32_t sum_of_ends;
};

struct EchoScratch {
  uint32_t* matches;     // [max rows][MatchesPerRow]
  int32_t* counts;       // [max rows], zero between steps
  PhraseCount* phrases;  // [max rows][kTrailTokens], likewise

  SFI_HOST_DEVICE static constexpr int64_t MatchesPerRow(int32_t max_tokens) {
    return int64_t{CeilDiv(max_tokens, kEchoWarpTokens)} * kMaxEchoPages;
  }
};

// For the fast rows among the first `max_rows`: finds Step::echo_pages and StepRow::echo_found.
void FindEchoPages(const Slots& slots, const Step& step, const EchoScratch& scratch, int32_t max_rows,
                   cudaStream_t stream);

// Then Step::echo_masks, which leave out what each layer's and head's packed buffer holds.
void MaskEchoPages(const Slots& slots, const Step& step, const KvPool& pool, int32_t max_rows, cudaStream_t stream);

}  // namespace sfi::cuda
