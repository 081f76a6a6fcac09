#include "worker/cuda/resources.h"

#include <algorithm>

#include "kernels/common/host_device.h"

namespace sfi::cuda {

Stream CreateStream(int priority) {
  cudaStream_t stream = nullptr;
  SFI_CUDA_CHECK(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority));
  return Stream(stream);
}

Event CreateEvent(unsigned flags) {
  cudaEvent_t event = nullptr;
  SFI_CUDA_CHECK(cudaEventCreateWithFlags(&event, flags));
  return Event(event);
}

size_t FreeDeviceBytes() {
  size_t free = 0;
  size_t total = 0;
  SFI_CUDA_CHECK(cudaMemGetInfo(&free, &total));
  return free;
}

// Our streams do not wait for the default one, so these two finish their work before they return.
void* DeviceArena::AllocateBytes(size_t bytes) {
  constexpr size_t kLargePage = size_t{2} << 20U;  // small arrays share one
  bytes = std::max<size_t>(bytes, 1);
  bytes_ += static_cast<int64_t>(bytes < kLargePage / 2 ? bytes : RoundUp(bytes, kLargePage));
  if (exhausted_) return nullptr;
  void* array = nullptr;
  const cudaError_t allocated = cudaMalloc(&array, bytes);
  if (allocated == cudaErrorMemoryAllocation) {
    static_cast<void>(cudaGetLastError());
    exhausted_ = true;
    return nullptr;
  }
  SFI_CUDA_CHECK(allocated);
  arrays_.emplace_back(array);
  SFI_CUDA_CHECK(cudaMemset(array, 0, bytes));
  SFI_CUDA_CHECK(cudaStreamSynchronize(nullptr));
  return array;
}

void DeviceArena::Upload(void* target, const void* source, size_t bytes) {
  SFI_CUDA_CHECK(cudaMemcpy(target, source, bytes, cudaMemcpyHostToDevice));
  SFI_CUDA_CHECK(cudaStreamSynchronize(nullptr));
}

void* PinnedArena::AllocateBytes(size_t bytes) {
  constexpr size_t kAlignment = 16;
  constexpr size_t kFirstBlockBytes = size_t{4} << 20U;
  bytes = RoundUp(bytes, kAlignment);
  if (blocks_.empty() || used_ + bytes > capacity_) {
    capacity_ = std::max({kFirstBlockBytes, 2 * capacity_, bytes});
    used_ = 0;
    void* block = nullptr;
    SFI_CUDA_CHECK(cudaMallocHost(&block, capacity_));
    blocks_.emplace_back(block);
  }
  used_ += bytes;
  return static_cast<std::byte*>(blocks_.back().get()) + (used_ - bytes);
}

void PinnedArena::Reset() {
  if (blocks_.size() > 1) blocks_.erase(blocks_.begin(), blocks_.end() - 1);
  used_ = 0;
}

}  // namespace sfi::cuda
