#include "tests/executor/shared_gpu_links.h"

#include <utility>

#include "worker/ranks/thread_collective.h"

namespace sfi {
namespace {

class StagedCollective final : public Collective {
 public:
  StagedCollective(std::unique_ptr<Collective> on_host, cudaStream_t stream)
      : on_host_(std::move(on_host)), stream_(stream) {}

  int32_t rank() const override { return on_host_->rank(); }
  int32_t size() const override { return on_host_->size(); }

  void AllReduce(std::span<float> values) override {
    std::vector<float> staged(values.size());
    Copy(values, staged);
    on_host_->AllReduce(staged);
    Copy(staged, values);
  }

  void AllGather(std::span<const float> own, std::span<float> all) override {
    std::vector<float> staged_own(own.size());
    std::vector<float> staged_all(all.size());
    Copy(own, staged_own);
    on_host_->AllGather(staged_own, staged_all);
    Copy(staged_all, all);
  }

 private:
  void Copy(std::span<const float> from, std::span<float> to) const {
    SFI_CUDA_CHECK(cudaMemcpyAsync(to.data(), from.data(), from.size_bytes(), cudaMemcpyDefault, stream_));
    SFI_CUDA_CHECK(cudaStreamSynchronize(stream_));
  }

  std::unique_ptr<Collective> on_host_;
  cudaStream_t stream_;
};

}  // namespace

absl::StatusOr<std::vector<RankLinks>> LinkOnSharedGpu(std::span<const cuda::RankPlace> places, int32_t replicas) {
  std::vector<RankLinks> links = LinkThreads(static_cast<int32_t>(places.size()), replicas);
  for (size_t rank = 0; rank < links.size(); ++rank) {
    for (std::unique_ptr<Collective>* end : {&links[rank].all, &links[rank].replicas}) {
      *end = std::make_unique<StagedCollective>(std::move(*end), places[rank].stream);
    }
  }
  return links;
}

}  // namespace sfi
