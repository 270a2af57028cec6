// A memory resource for RMM that calls the hooks, and the way to put it in one of RMM's Python objects.
#include <rmm/aligned.hpp>
#include <rmm/error.hpp>
#include <rmm/resource_ref.hpp>

#include <unistd.h>

#include <cstdio>
#include <optional>
#include <stdexcept>

#include "hooks.h"

namespace {

// During exit Python ends a thread that asks for the GIL with pthread_exit(). Unwinding RMM's frames would
// abort the process, so the thread hangs here instead, as Python 3.14 has it do. Hooks throw nothing else.
template <class Hook, class... Arguments> int call(Hook hook, Arguments... arguments) {
    try {
        return hook(arguments...);
    } catch (...) {
        for (;;)
            pause();
    }
}

// RMM copies a resource into each of its buffers, so this is small and owns nothing.
struct Resource {
    const cym_rmm_hooks *hooks;
    int device;

    void *allocate(cuda::stream_ref stream, size_t size, size_t alignment = rmm::CUDA_ALLOCATION_ALIGNMENT) {
        return allocate_or_throw(size, alignment, stream.get(), false);
    }

    void *allocate_sync(size_t size, size_t alignment = rmm::CUDA_ALLOCATION_ALIGNMENT) {
        return allocate_or_throw(size, alignment, nullptr, true);
    }

    void deallocate(cuda::stream_ref stream, void *ptr, size_t, size_t = 0) noexcept {
        char error[CYM_RMM_ERROR_SIZE];
        if (call(hooks->deallocate, device, ptr, stream.get(), error) != CYM_RMM_OK)
            std::fprintf(stderr, "cymempool: RMM's free of %p was ignored: %s\n", ptr, error);
    }

    // RMM's own resources free on the default stream here.
    void deallocate_sync(void *ptr, size_t size, size_t = 0) noexcept {
        deallocate(cuda::stream_ref{cudaStream_t{nullptr}}, ptr, size);
    }

    bool operator==(const Resource &) const = default;

    // Its presence tells RMM what kind of memory this is.
    [[maybe_unused]] friend constexpr void get_property(const Resource &, cuda::mr::device_accessible) {}

    void *allocate_or_throw(size_t size, size_t alignment, void *stream, bool is_sync) {
        char error[CYM_RMM_ERROR_SIZE];
        void *ptr = nullptr;
        const int code = call(hooks->allocate, device, size, alignment, stream, is_sync, &ptr, error);
        if (code == CYM_RMM_OUT_OF_MEMORY)
            throw rmm::out_of_memory(error);
        if (code != CYM_RMM_OK)
            throw std::runtime_error(error);
        return ptr;
    }
};

// The one field of the Python class DeviceMemoryResource, which RMM's .pxd files declare for compiled code.
using Field = std::optional<std::optional<rmm::device_async_resource_ref>>;

} // namespace

#pragma GCC visibility push(default)

extern "C" size_t cymempool_field_size() { return sizeof(Field); }

extern "C" int cymempool_is_filled(const Field *field) { return field->has_value() && (*field)->has_value(); }

// The resource is never freed: the field only refers to it.
extern "C" void cymempool_fill(Field *field, const cym_rmm_hooks *hooks, int device) {
    field->emplace(std::in_place, *new Resource{hooks, device});
}

#pragma GCC visibility pop
