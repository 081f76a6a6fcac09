#include "worker/cpu/rank_selection.h"

#include <algorithm>
#include <vector>

namespace sfi {

void SelectWithRanks(Selector& selector, const RankLinks& links) {
  links.replicas->AllReduce(selector.evidence());
  const int32_t replicas = links.replicas->size();
  if (links.all->size() == replicas || selector.policy().exclusivity == 0) return selector.SelectAndPack();

  selector.Score();
  const size_t own = selector.scores().size();
  std::vector<float> layer(own * links.all->size());
  links.all->AllGather(selector.scores(), layer);
  // A replicated head counts once.
  for (int32_t group = 1; replicas > 1 && group < links.all->size() / replicas; ++group) {
    std::copy_n(layer.data() + group * replicas * own, own, layer.data() + group * own);
  }
  selector.ApplyExclusivity(std::span(layer).first(layer.size() / replicas));
  selector.Pack();
}

}  // namespace sfi
