#pragma once

#include <cstdint>

#include "kernels/common/drafts.h"
#include "kernels/common/head_size.h"
#include "kernels/common/kv_layout.h"
#include "kernels/common/layer_budget.h"
#include "kernels/common/policy.h"
#include "kernels/common/sampling.h"
#include "kernels/common/trigger.h"
#include "kernels/cuda/decode_work.h"
#include "kernels/cuda/runtime.h"

// The state that lives on the GPU, as kernels see it. Views own nothing, and are passed by value.
namespace sfi::cuda {

struct KvPool {
  KvLayout layout;
  KvType type;
  std::byte* data;
  TokenTag* tags;
  TokenScales* scales;  // null but for FP8

  // Element is Bf16 or Fp8, as `type` says.
  template <typename Element>
  SFI_HOST_DEVICE Element* Key(int64_t cell, int32_t token) const {
    return reinterpret_cast<Element*>(data) + layout.KeyOffset(cell, token);
  }
  template <typename Element>
  SFI_HOST_DEVICE Element* Value(int64_t cell, int32_t token) const {
    return reinterpret_cast<Element*>(data) + layout.ValueOffset(cell, token);
  }
  int64_t DataBytes() const { return layout.NumCells() * layout.CellElements() * ElementBytes(type); }
};

template <typename Element>
inline constexpr bool kIsFp8 = sizeof(Element) == sizeof(Fp8);

// Calls use.template operator()<head_dim, Element>() for the pool's head size and type.
template <typename Use>
void WithPoolFormat(const KvPool& pool, Use use) {
  WithHeadDim(pool.layout.head_dim, [&]<int32_t kHeadDim>() {
    if (pool.type == KvType::kFp8) {
      use.template operator()<kHeadDim, Fp8>();
    } else {
      use.template operator()<kHeadDim, Bf16>();
    }
  });
}

struct SlotState {
  Policy policy;
  SamplingParams sampling;
  int32_t prompt_length;
  int32_t known_length;  // tokens below it were given, so sampling does not overwrite them
  int32_t num_biases;
  int32_t num_stop_tokens;
  int32_t length;         // tokens whose KV is in the pages, drafts aside
  int32_t selected_at;    // see DecideStep
  int32_t folded_length;  // tokens that are in the recurrent layers' states
};

inline constexpr uint32_t kSeenInPrompt = 0x80000000U;  // in a token count; the other bits count the output

// What lasts from step to step. Every array is [slot][...].
struct Slots {
  SlotState* states;
  int32_t* tokens;         // [max_tokens]
  int32_t* context_pages;  // [max_context_pages]
  int32_t* packed_pages;   // [max_packed_pages]
  uint32_t* token_counts;  // [vocab_size], kept only for slots with penalties
  LogitBias* biases;       // [kMaxLogitBiases]
  int32_t* stop_tokens;    // [kMaxStopTokens]
  // Kept only for a policy that DiffersByLayer.
  PackedSize* packed_sizes;  // [layer]
  float* drifts;             // [layer][KV head]
  int32_t max_tokens;
  int32_t max_context_pages;
  int32_t max_packed_pages;
  int32_t vocab_size;

  SFI_HOST_DEVICE int32_t* Tokens(int32_t slot) const { return tokens + int64_t{slot} * max_tokens; }
  SFI_HOST_DEVICE int32_t* ContextPages(int32_t slot) const {
    return context_pages + int64_t{slot} * max_context_pages;
  }
  SFI_HOST_DEVICE int32_t* PackedPages(int32_t slot) const { return packed_pages + int64_t{slot} * max_packed_pages; }
  SFI_HOST_DEVICE uint32_t* TokenCounts(int32_t slot) const { return token_counts + int64_t{slot} * vocab_size; }
  SFI_HOST_DEVICE LogitBias* Biases(int32_t slot) const { return biases + int64_t{slot} * kMaxLogitBiases; }
  SFI_HOST_DEVICE int32_t* StopTokens(int32_t slot) const { return stop_tokens + int64_t{slot} * kMaxStopTokens; }
};

// One token of the batch. Those of decode rows come first, then prefill chunks.
struct BatchToken {
  int32_t slot;
  int32_t position;
};

inline constexpr int32_t kFullCoverage = 1 << 30;

// A token's place in its decode row.
struct TokenPlace {
  DecodeMode mode = DecodeMode::kTriggered;
  int32_t decode_row = 0;
  int32_t row_tokens = 1;
  int32_t offset = 0;         // the row's tokens before this one
  int32_t drafts_before = 0;  // those, and the ones that the row skips
  int32_t draft = 0;          // if there are any: the draft that this token stands for
};

// A token at which the step samples. Those of the decode rows come first, in the batch's order, and then the last token
// of each chunk that ends a prefill, or all tokens of one that scores its prompt.
//
// A decode row attends to the page list that its first token describes: the packed pages, the echo pages, and then the
// context from window_start on. In a dense row the first two are empty.
struct StepRow {
  int32_t slot;
  int32_t length;      // the forwarded token included
  int32_t last_token;  // its index in the batch
  StepKind kind;
  TokenPlace place;
  int32_t mask;  // its index in SamplerScratch::masks, or -1
  int32_t packed_tokens;
  int32_t echo_entries;   // the policy's number; those past echo_found are masked out
  int32_t trail_entries;  // the most of them that the trail takes
  int32_t echo_found;
  int32_t window_start;
  // For a row that selects: its candidates' positions, and where its share of the Selector's scratch begins.
  int32_t first_candidate;
  int32_t end_candidate;
  int64_t scratch_token;
  int32_t coverage;      // in units of 1 / kFullCoverage, added up over the layers; negative if it is not measured
  int32_t summaries;     // see FastView
  int32_t summary_page;  // of the pool, if it has one
  int32_t unfolded;      // tokens that have stood, and that recurrent layers must fold in first

  // These three are for the first token of a decode row.
  SFI_HOST_DEVICE int32_t LastLength() const { return length + place.row_tokens - 1; }
  SFI_HOST_DEVICE int32_t PagesBeforeWindow() const { return PagesFor(packed_tokens + summaries) + echo_entries; }
  SFI_HOST_DEVICE int32_t NumListedPages() const { return PagesBeforeWindow() + PagesFor(LastLength() - window_start); }
};

// A decode row, and the range of its work items: see decode_work.h.
struct RowItems {
  StepRow row;
  int32_t index;
  int32_t first_item;
  int32_t end_item;
};

// See decode_work.h.
struct Segment {
  int32_t row_index;
  int32_t first_item;
  int32_t end_item;
  int32_t kv_head;
  int32_t first_head;  // of its query heads
  int32_t num_heads;

  // The one that holds an item of the row.
  SFI_HOST_DEVICE static Segment Of(const RowItems& row, int32_t item, int32_t num_kv_heads, int32_t group) {
    const int32_t tiles = TilesPerGroup(group);
    const int32_t items = (row.end_item - row.first_item) / (num_kv_heads * tiles);
    const int32_t index = (item - row.first_item) / items;
    const int32_t first = row.first_item + index * items;
    const int32_t in_group = index % tiles * kTileHeads;
    return {row.index,
            first,
            first + items,
            index / tiles,
            index / tiles * group + in_group,
            Min(group - in_group, kTileHeads)};
  }
};

// The work items of one block of decode attention. It includes the row and the segment of the first item, so that the
// block needs only one load, and no division, to start.
struct KvSplit {
  RowItems first_row;
  Segment first_segment;
  int32_t first_item;
  int32_t end_item;
  int32_t items_per_block;
};

// A decode row's tokens. In a wide step, also its range of cost units: see wide_attention.cu.
struct RowSpan {
  int32_t first_token;
  int32_t first_unit;
  int32_t end_unit;
};

// Positions in one block's share of a selection.
inline constexpr int32_t kSelectorChunk = 2016;

// The layers take turns at this many streams of the Selector, each with its own scratch. One layer's selection may thus
// last until the layer after the next begins.
inline constexpr int32_t kSelectorLanes = 2;

// Top-K has one block for each job and KV head, and attention waits for the multiprocessors that those slow down. So a
// step with few jobs keeps the logits of several layers in a lane's scratch, and selects for that batch at its last
// layer.
inline constexpr int32_t kMaxBatchedHeads = 160;  // over those layers and the jobs

SFI_HOST_DEVICE constexpr int32_t LayersPerLane(int32_t num_layers) { return CeilDiv(num_layers, kSelectorLanes); }

// A row that selects in this step.
struct SelectorJob {
  Policy policy;
  int32_t slot;
  int32_t length;
  int32_t row;
  int32_t first_query;  // the batch index of the first of kPromptQueries, or -1 if attention left its logits
  int32_t first_chunk;  // a running count over the jobs
  int64_t scratch_token;
  bool has_outgoing;  // an earlier selection, whose coverage it measures and whose scores it remembers
  FastView outgoing;  // if so, what a fast step would have read
  bool adapts;        // whether it updates the slot's drifts

  // Candidates lie from the policy's sink up to here.
  SFI_HOST_DEVICE int32_t EndCandidate() const {
    return policy.NumCandidates(length) > 0 ? policy.WindowStart(length) : 0;
  }
  SFI_HOST_DEVICE int32_t NumChunks() const { return CeilDiv(EndCandidate(), kSelectorChunk); }
};

// Written by the GPU into pinned host memory.
struct RowOutput {
  int32_t token;
  int32_t sampled_token;
  float logprob;
  StepKind kind;
  int32_t context_tokens;
  int32_t tokens_read;
  int32_t non_finite;
  int32_t num_tokens;  // in a verify's first row: how many of its rows stand. `non_finite` is then for all of them.
  float coverage;      // negative if it is not measured
  float margin;        // see ChoiceMargin
  int32_t num_top;
  TokenLogprob top[kMaxTopLogprobs];
};

struct StepHeader {
  int32_t num_decode_rows;
  int32_t num_decode_tokens;
  int32_t num_jobs;
  int32_t num_chunks;      // of all jobs, for one KV head
  int64_t scratch_tokens;  // of all jobs
  bool any_exclusivity;
  bool is_long;                // see kLongStepBlocks
  int32_t units_per_block;     // of a wide step: see RowSpan
  int32_t batched_layers = 1;  // see kMaxBatchedHeads

  // A layer's index within its batch.
  SFI_HOST_DEVICE int32_t PlaceOfLayer(int32_t layer) const { return layer / kSelectorLanes % batched_layers; }
};

// What BeginStep decides for one step, and the echo kernels add. Graphs replay against these fixed addresses.
struct Step {
  StepHeader* header;
  BatchToken* tokens;        // [max batch tokens]
  StepRow* rows;             // [max sampled tokens]
  RowSpan* spans;            // [max rows]
  int32_t* first_item;       // [max rows + 1]: see decode_work.h
  KvSplit* kv_splits;        // [AttentionScratch::MaxBlocks]
  SelectorJob* jobs;         // [max rows]
  int32_t* echo_pages;       // [max rows][kMaxEchoPages]: indices into the row's context pages
  int32_t* echo_pool_pages;  // the same, as pages of the pool
  uint16_t* echo_masks;      // [max rows][layer][KV head][kMaxEchoPages]: bit i is set if token i is to be read
  // With WorkerOptions::layer_budgets, the arrays from `header` to `jobs`, but for `tokens`, are followed by a copy for
  // each layer. In those, rows and jobs have that layer's sizes.
  int32_t layer_copies;
  int32_t max_rows;
  int32_t max_samples;
  int32_t max_splits;
  const float* first_drifts;  // [layer]

  // That layer's copy, or the step itself if there are none.
  SFI_HOST_DEVICE Step OfLayer(int32_t layer) const {
    const int64_t copy = layer_copies > 0 ? layer + 1 : 0;
    Step own = *this;
    own.header += copy;
    own.rows += copy * max_samples;
    own.spans += copy * max_rows;
    own.first_item += copy * (max_rows + 1);
    own.kv_splits += copy * max_splits;
    own.jobs += copy * max_rows;
    return own;
  }
  SFI_HOST_DEVICE int32_t* EchoPages(int32_t row) const { return echo_pages + int64_t{row} * kMaxEchoPages; }
  SFI_HOST_DEVICE int32_t* EchoPoolPages(int32_t row) const { return echo_pool_pages + int64_t{row} * kMaxEchoPages; }
  SFI_HOST_DEVICE uint16_t* EchoMasks(const KvLayout& layout, int32_t row, int32_t layer, int32_t head) const {
    return echo_masks + ((int64_t{row} * layout.num_layers + layer) * layout.num_kv_heads + head) * kMaxEchoPages;
  }
};

// What turns a layer's raw query and key projections into the vectors that attention uses.
struct HeadTransform {
  const Bf16* query_gain;  // [head_dim], or null for a model without query and key norms
  const Bf16* key_gain;
  // [batch token][head_dim / 2]: cosine and sine for each dimension of a head's first half. With partial rotary the
  // sine has the sign with which that dimension takes its partner. Null in a layer that does not rotate.
  const float2* rotations;
  float epsilon;
  int32_t partial_pairs = 0;  // with partial rotary the number of pairs, a power of two, and otherwise zero
  float query_scale = 1;
  const float* query_scales = nullptr;  // a further factor for each batch token, or null
  bool norms_values = false;            // without weights
  const float* sinks = nullptr;         // [query head]: see LayerSpec::attention_sinks

  SFI_HOST_DEVICE float QueryScale(int32_t batch_token) const {
    return query_scales != nullptr ? query_scale * query_scales[batch_token] : query_scale;
  }
};

}  // namespace sfi::cuda
