// Calling the hooks from C++.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>
#include <atomic>
#include <string>
#include <vector>

#include "hooks.h"

namespace cymempool {

namespace caching = c10::cuda::CUDACachingAllocator;

using c10::CachingDeviceAllocator::DeviceStats;
using c10::DeviceIndex;
using c10::cuda::CUDAStream;
using c10::cuda::MempoolId_t;
using c10::cuda::CUDACachingAllocator::CUDAAllocator;

inline const cym_torch_hooks *hooks;

// Calls a hook that can fail, and throws what PyTorch would. False if the pointer was not ours.
template <class Hook, class... Arguments> bool call(Hook hook, Arguments... arguments) {
    char error[CYM_TORCH_ERROR_SIZE];
    const int code = hook(arguments..., error);
    TORCH_CHECK_WITH(OutOfMemoryError, code != CYM_TORCH_OUT_OF_MEMORY, static_cast<const char *>(error));
    TORCH_CHECK(code != CYM_TORCH_FAILED, static_cast<const char *>(error));
    return code == CYM_TORCH_OK;
}

// The pool's refusal, which is not yet the last word.
struct Refusal {
    std::string text;
};

// Calls `allocate` or `allocate_segment`.
template <class Hook> void *allocate_with(Hook hook, size_t size, const cym_torch_stream &stream) {
    char error[CYM_TORCH_ERROR_SIZE];
    void *ptr = nullptr;
    const int code = hook(size, &stream, &ptr, error);
    if (code == CYM_TORCH_OUT_OF_MEMORY)
        throw Refusal{error};
    TORCH_CHECK(code == CYM_TORCH_OK, static_cast<const char *>(error));
    return ptr;
}

// Calls `list_blocks` or `list_pages`, and sorts by address.
template <class Hook> std::vector<cym_torch_block> list(Hook hook, int device) {
    std::vector<cym_torch_block> blocks;
    size_t count = 0;
    while ((count = hook(device, blocks.data(), blocks.size())) > blocks.size())
        blocks.resize(count + count / 8);
    blocks.resize(count);
    std::sort(blocks.begin(), blocks.end(), [](auto &a, auto &b) { return a.address < b.address; });
    return blocks;
}

// The id of an external stream is its handle.
inline cym_torch_stream describe(const CUDAStream &stream) {
    cudaStream_t handle = stream.stream();
    return {handle, stream.device_index(), stream.id() != reinterpret_cast<c10::StreamId>(handle)};
}

// Reports the streams that PyTorch's pools have made since the last call. Any of them may read a tensor.
// Each priority has 32, made in order, and one that has not been made yet has a null handle.
inline void list_streams(int device) noexcept {
    constexpr int priorities = c10::cuda::max_compile_time_stream_priorities, pool_size = 32;
    static std::atomic<int> reported[C10_COMPILE_TIME_MAX_GPUS][priorities];
    if (device >= C10_COMPILE_TIME_MAX_GPUS)
        return;
    for (int priority = 0; priority < priorities; ++priority) {
        std::atomic<int> &count = reported[device][priority];
        try {
            for (int index = count; index < pool_size; count = ++index) {
                const c10::StreamId id = index << 5 | (priority + 1) << 1 | 1;
                const auto handle = CUDAStream::unpack3(id, DeviceIndex(device), c10::kCUDA).stream();
                const cym_torch_stream stream{handle, device, true};
                if (!handle || !hooks->add_stream(&stream))
                    break;
            }
        } catch (const c10::Error &) {
            if (priority == 0)
                return;        // PyTorch has not set up its streams yet.
            count = pool_size; // The device has fewer priorities.
        }
    }
}

class WithoutGil {
  public:
    WithoutGil() : dropped_(hooks->drop_gil()) {}
    WithoutGil(const WithoutGil &) = delete;
    ~WithoutGil() { hooks->retake_gil(dropped_); } // At exit, a daemon thread stays in there.

  private:
    void *dropped_;
};

} // namespace cymempool
