#include "worker/cuda/rank_exchanges.h"

#include "kernels/common/vocabulary_split.h"
#include "kernels/cuda/token_ops.h"

namespace sfi::cuda {

int32_t RankExchanges::first_token() const {
  return FirstToken(config_.vocab_size, links_.all->rank(), links_.all->size());
}

void RankExchanges::SumResidual(int32_t tokens) const {
  links_.all->AllReduce({state_.activations.residual, static_cast<size_t>(tokens) * config_.hidden_size});
}

void RankExchanges::GatherLogits(int32_t rows) const {
  const int32_t ranks = links_.all->size();
  const size_t own = static_cast<size_t>(rows) * CeilDiv(config_.vocab_size, ranks);
  links_.all->AllGather({state_.activations.logits, own}, {state_.gathered_logits, own * ranks});
  JoinLogits(state_.gathered_logits, ranks, rows, config_.vocab_size, state_.activations.logits, stream_);
}

SelectorExchanges RankExchanges::ForSelection(const StepHeader& header) const {
  SelectorExchanges exchanges{
      .scratch_tokens = header.scratch_tokens, .ranks = links_.all->size(), .replicas = links_.replicas->size()};
  if (header.num_jobs > 0 && exchanges.replicas > 1) {
    exchanges.sum_over_replicas = [this](std::span<float> roots) { links_.replicas->AllReduce(roots); };
  }
  if (header.any_exclusivity && exchanges.ranks > exchanges.replicas) {
    exchanges.gather_from_ranks = [this](std::span<const float> own) {
      links_.all->AllGather(own, {state_.gathered_scores, own.size() * links_.all->size()});
      return state_.gathered_scores;
    };
  }
  return exchanges;
}

}  // namespace sfi::cuda
