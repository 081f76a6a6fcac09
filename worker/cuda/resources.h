#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <type_traits>
#include <vector>

#include "kernels/cuda/runtime.h"

// Owners of CUDA's handles and memory.
namespace sfi::cuda {

template <auto kDestroy>
struct Destroyer {
  template <typename T>
  void operator()(T* handle) const {
    static_cast<void>(kDestroy(handle));
  }
};
template <typename Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<kDestroy>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;

// Blocks of a stream with a lower number go first.
Stream CreateStream(int priority = 0);
Event CreateEvent(unsigned flags = cudaEventDisableTiming);

size_t FreeDeviceBytes();

// Device arrays that live as long as their arena, zeroed. Once one does not fit, it and all later ones are null and
// `exhausted` says so, so a caller checks once, after allocating all that it needs.
class DeviceArena {
 public:
  // Its arrays are all null, and `bytes` says what they would take.
  static DeviceArena ThatOnlyCounts() {
    DeviceArena arena;
    arena.exhausted_ = true;
    return arena;
  }

  template <typename T>
  T* Allocate(int64_t count) {
    return static_cast<T*>(AllocateBytes(sizeof(T) * static_cast<size_t>(count)));
  }
  template <typename T>
  T* Copy(std::span<const T> values) {
    T* copy = Allocate<T>(static_cast<int64_t>(values.size()));
    if (copy != nullptr) Upload(copy, values.data(), values.size_bytes());
    return copy;
  }
  bool exhausted() const { return exhausted_; }
  // All that has been asked for. Counted here, since the GPU's free memory also moves with other processes.
  int64_t bytes() const { return bytes_; }

 private:
  void* AllocateBytes(size_t bytes);
  static void Upload(void* target, const void* source, size_t bytes);

  std::vector<Owned<void*, cudaFree>> arrays_;
  int64_t bytes_ = 0;
  bool exhausted_ = false;
};

// Pinned host memory, which kernels can address too. It grows on demand, and what it has handed out stays put until
// Reset, which the owner calls once the GPU has finished with it.
class PinnedArena {
 public:
  template <typename T>
  std::span<T> Allocate(size_t count) {
    return {static_cast<T*>(AllocateBytes(sizeof(T) * count)), count};
  }
  template <typename T>
  std::span<T> Copy(std::span<const T> values) {
    const std::span<T> copy = Allocate<T>(values.size());
    if (!values.empty()) std::memcpy(copy.data(), values.data(), values.size_bytes());
    return copy;
  }
  // Queues a copy of `values` to the device.
  template <typename T>
  void Upload(T* target, std::span<const T> values, cudaStream_t stream) {
    if (values.empty()) return;
    SFI_CUDA_CHECK(cudaMemcpyAsync(target, Copy(values).data(), values.size_bytes(), cudaMemcpyHostToDevice, stream));
  }
  void Reset();

 private:
  void* AllocateBytes(size_t bytes);

  std::vector<Owned<void*, cudaFreeHost>> blocks_;  // each at least twice the one before; only the last has room
  size_t capacity_ = 0;
  size_t used_ = 0;
};

}  // namespace sfi::cuda
