// The C table of cymempool.h for C++17, in both directions. It needs the CUDA runtime and CCCL.
//
//   from a table:  cymempool::resource<Properties...>   a libcu++ memory resource
//                  cymempool::thrust_allocator<T>       for Thrust's containers and temporaries
//   to a table:    cymempool::resource_table<Resource>, cymempool::allocator_table<Allocator>
//
// Nothing here keeps a table alive: hold on to its capsule.
#ifndef CYMEMPOOL_HPP
#define CYMEMPOOL_HPP

#include <cuda_runtime_api.h>
#include <thrust/device_malloc_allocator.h>
#include <thrust/device_ptr.h>

#include <cstddef>
#include <cstdint>
#include <cuda/memory_resource>
#if __has_include(<cuda/stream>)
#include <cuda/stream>
#else
#include <cuda/stream_ref>
#endif
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include "cymempool.h"

namespace cymempool {

inline constexpr std::size_t default_alignment = 256;

// Any failure but out-of-memory, which is std::bad_alloc. `status` is one of cymempool.h.
struct error : std::runtime_error {
  explicit error(int code)
      : std::runtime_error("cymempool: allocate failed with status " + std::to_string(code)), status(code) {}
  int status;
};

namespace detail {

// To the table NULL is always the legacy stream, whatever it means to the code that includes this.
inline void* handle_of(cudaStream_t stream) noexcept {
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
  return stream ? stream : cudaStreamPerThread;
#else
  return stream ? stream : cudaStreamLegacy;
#endif
}

inline cudaStream_t stream_of(void* handle) noexcept {
  return handle ? static_cast<cudaStream_t>(handle) : cudaStreamLegacy;
}

inline void* take(const cymempool_allocator* table, std::size_t size, std::size_t alignment, void* stream) {
  void* ptr = nullptr;
  int status = table->allocate(table->context, size, alignment, stream, &ptr);
  if (status == CYMEMPOOL_OUT_OF_MEMORY) throw std::bad_alloc();
  if (status != CYMEMPOOL_OK) throw error(status);
  return ptr;
}

template <class Call>
int status_of(Call call) noexcept {
  try {
    return call();
  } catch (const std::bad_alloc&) {
    return CYMEMPOOL_OUT_OF_MEMORY;
  } catch (const error& failure) {
    return failure.status;
  } catch (...) {
    return CYMEMPOOL_FAILED;
  }
}

template <template <class> class Expression, class T, class = void>
inline constexpr bool has = false;
template <template <class> class Expression, class T>
inline constexpr bool has<Expression, T, std::void_t<Expression<T>>> = true;

// CCCL 3.1 renamed allocate to allocate_sync, and allocate_async to allocate with the stream first.
template <class R>
using allocate_sync = decltype(std::declval<R&>().allocate_sync(std::size_t{}, std::size_t{}));
template <class R>
using stream_first = decltype(std::declval<R&>().allocate(std::declval<cuda::stream_ref>(), 1, 1));
template <class R>
using stream_last = decltype(std::declval<R&>().allocate_async(1, 1, std::declval<cuda::stream_ref>()));

// Gives a table its functions, from the `take` and `give_back` of `Derived`.
template <class Derived>
class table_base {
 public:
  table_base(const table_base&) = delete;
  table_base& operator=(const table_base&) = delete;

  // Valid while this object lives. Its record_stream fails: cymempool.adapt() does that job itself.
  const cymempool_allocator* table() const noexcept { return &table_; }

 protected:
  table_base(int device, int memory_type) noexcept
      : table_{CYMEMPOOL_TABLE_VERSION, device, memory_type, this, on_allocate, on_deallocate, on_record} {}

  // For memory that is not stream-ordered.
  static int wait_for(void* stream) noexcept {
    if (stream == CYMEMPOOL_SYNC) return CYMEMPOOL_OK;
    return cudaStreamSynchronize(stream_of(stream)) == cudaSuccess ? CYMEMPOOL_OK : CYMEMPOOL_FAILED;
  }

 private:
  static Derived& self(void* context) noexcept {
    return static_cast<Derived&>(*static_cast<table_base*>(context));
  }

  static int on_allocate(void* context, std::size_t size, std::size_t alignment, void* stream, void** ptr) {
    *ptr = nullptr;
    if (!alignment || alignment & (alignment - 1) || stream == CYMEMPOOL_ALLOCATION_STREAM) {
      return CYMEMPOOL_INVALID_ARGUMENT;
    }
    if (!size) return CYMEMPOOL_OK;
    return status_of([&]() -> int {
      void* taken = self(context).take(size, alignment, stream);
      if (!taken) return CYMEMPOOL_OUT_OF_MEMORY;
      if (reinterpret_cast<std::uintptr_t>(taken) % alignment) {
        self(context).give_back(taken, size, alignment, stream);
        return CYMEMPOOL_INVALID_ARGUMENT;
      }
      *ptr = taken;
      return CYMEMPOOL_OK;
    });
  }

  static int on_deallocate(void* context, void* ptr, std::size_t size, std::size_t alignment, void* stream) {
    if (stream == CYMEMPOOL_ALLOCATION_STREAM) return CYMEMPOOL_INVALID_ARGUMENT;
    if (!ptr) return CYMEMPOOL_OK;
    return status_of([&] { return self(context).give_back(ptr, size, alignment, stream); });
  }

  static int on_record(void*, void*, void*) { return CYMEMPOOL_FAILED; }

  cymempool_allocator table_;
};

}  // namespace detail

// A table as a libcu++ memory resource, in the spellings of CCCL before and since 3.1.
// `Properties` are what it claims, such as cuda::mr::device_accessible.
template <class... Properties>
class resource {
 public:
  explicit resource(const cymempool_allocator* table) noexcept : table_(table) {}

  void* allocate(cuda::stream_ref stream, std::size_t size, std::size_t alignment = default_alignment) {
    return detail::take(table_, size, alignment, detail::handle_of(stream.get()));
  }
  void deallocate(cuda::stream_ref stream, void* ptr, std::size_t size,
                  std::size_t alignment = default_alignment) noexcept {
    table_->deallocate(table_->context, ptr, size, alignment, detail::handle_of(stream.get()));
  }
  void* allocate_sync(std::size_t size, std::size_t alignment = default_alignment) {
    return detail::take(table_, size, alignment, CYMEMPOOL_SYNC);
  }
  void deallocate_sync(void* ptr, std::size_t size, std::size_t alignment = default_alignment) noexcept {
    table_->deallocate(table_->context, ptr, size, alignment, CYMEMPOOL_SYNC);
  }

  void* allocate_async(std::size_t size, std::size_t alignment, cuda::stream_ref stream) {
    return allocate(stream, size, alignment);
  }
  void deallocate_async(void* ptr, std::size_t size, std::size_t alignment, cuda::stream_ref stream) noexcept {
    deallocate(stream, ptr, size, alignment);
  }
  void* allocate(std::size_t size, std::size_t alignment = default_alignment) {
    return allocate_sync(size, alignment);
  }
  void deallocate(void* ptr, std::size_t size, std::size_t alignment = default_alignment) noexcept {
    deallocate_sync(ptr, size, alignment);
  }

  bool operator==(const resource& other) const noexcept { return table_->context == other.table_->context; }
  bool operator!=(const resource& other) const noexcept { return !(*this == other); }

  template <class Property, std::enable_if_t<(std::is_same_v<Property, Properties> || ...), int> = 0>
  friend constexpr void get_property(const resource&, Property) noexcept {}

 private:
  const cymempool_allocator* table_;
};

// A table as a Thrust allocator, in the order of one stream. Thrust's containers work on the default one.
template <class T>
class thrust_allocator : public thrust::device_malloc_allocator<T> {
 public:
  using pointer = thrust::device_ptr<T>;
  using propagate_on_container_swap = std::true_type;
  using propagate_on_container_move_assignment = std::true_type;
  using is_always_equal = std::false_type;
  template <class U>
  struct rebind {
    using other = thrust_allocator<U>;
  };

  explicit thrust_allocator(const cymempool_allocator* table, cudaStream_t stream = nullptr) noexcept
      : table_(table), stream_(stream) {}
  template <class U>
  thrust_allocator(const thrust_allocator<U>& other) noexcept : table_(other.table_), stream_(other.stream_) {}

  pointer allocate(std::size_t count) {
    if (count > SIZE_MAX / sizeof(T)) throw std::bad_alloc();
    return pointer(static_cast<T*>(detail::take(table_, count * sizeof(T), alignment, handle())));
  }
  void deallocate(pointer ptr, std::size_t count) noexcept {
    table_->deallocate(table_->context, ptr.get(), count * sizeof(T), alignment, handle());
  }

  bool operator==(const thrust_allocator& other) const noexcept {
    return table_->context == other.table_->context && stream_ == other.stream_;
  }
  bool operator!=(const thrust_allocator& other) const noexcept { return !(*this == other); }

 private:
  template <class>
  friend class thrust_allocator;
  static constexpr std::size_t alignment = alignof(T) > default_alignment ? alignof(T) : default_alignment;
  void* handle() const noexcept { return detail::handle_of(stream_); }

  const cymempool_allocator* table_;
  cudaStream_t stream_;
};

// A libcu++ memory resource as a table. If it is not stream-ordered, a free first waits for its stream.
template <class Resource>
class resource_table : public detail::table_base<resource_table<Resource>> {
  using base = detail::table_base<resource_table>;

 public:
  resource_table(Resource wrapped, int device, int memory_type = CYMEMPOOL_MEMORY_CUDA)
      : base(device, memory_type), resource_(std::move(wrapped)) {}

 private:
  friend base;

  void* take(std::size_t size, std::size_t alignment, [[maybe_unused]] void* stream) {
    if constexpr (detail::has<detail::stream_first, Resource>) {
      if (stream != CYMEMPOOL_SYNC) return resource_.allocate(ordered(stream), size, alignment);
    } else if constexpr (detail::has<detail::stream_last, Resource>) {
      if (stream != CYMEMPOOL_SYNC) return resource_.allocate_async(size, alignment, ordered(stream));
    }
    if constexpr (detail::has<detail::allocate_sync, Resource>) {
      return resource_.allocate_sync(size, alignment);
    } else {
      return resource_.allocate(size, alignment);
    }
  }

  int give_back(void* ptr, std::size_t size, std::size_t alignment, void* stream) {
    if (stream != CYMEMPOOL_SYNC) return give_back_in_order(ptr, size, alignment, stream);
    if constexpr (detail::has<detail::allocate_sync, Resource>) {
      resource_.deallocate_sync(ptr, size, alignment);
    } else {
      resource_.deallocate(ptr, size, alignment);
    }
    return CYMEMPOOL_OK;
  }

  int give_back_in_order(void* ptr, std::size_t size, std::size_t alignment, void* stream) {
    if constexpr (detail::has<detail::stream_first, Resource>) {
      resource_.deallocate(ordered(stream), ptr, size, alignment);
      return CYMEMPOOL_OK;
    } else if constexpr (detail::has<detail::stream_last, Resource>) {
      resource_.deallocate_async(ptr, size, alignment, ordered(stream));
      return CYMEMPOOL_OK;
    } else {
      int status = base::wait_for(stream);
      return status == CYMEMPOOL_OK ? give_back(ptr, size, alignment, CYMEMPOOL_SYNC) : status;
    }
  }

  static cuda::stream_ref ordered(void* stream) noexcept { return detail::stream_of(stream); }

  Resource resource_;
};

// A Thrust allocator as a table. Its memory must be usable at once, and a free first waits for its stream.
template <class Allocator>
class allocator_table : public detail::table_base<allocator_table<Allocator>> {
  using base = detail::table_base<allocator_table>;
  using value = typename Allocator::value_type;
  using pointer = decltype(std::declval<Allocator&>().allocate(1));

 public:
  allocator_table(Allocator wrapped, int device, int memory_type = CYMEMPOOL_MEMORY_CUDA)
      : base(device, memory_type), allocator_(std::move(wrapped)) {}

 private:
  friend base;

  static std::size_t count(std::size_t size) noexcept { return (size - 1) / sizeof(value) + 1; }

  void* take(std::size_t size, std::size_t, void*) {
    return thrust::raw_pointer_cast(allocator_.allocate(count(size)));
  }

  int give_back(void* ptr, std::size_t size, std::size_t, void* stream) {
    int status = base::wait_for(stream);
    if (status == CYMEMPOOL_OK) allocator_.deallocate(pointer(static_cast<value*>(ptr)), count(size));
    return status;
  }

  Allocator allocator_;
};

}  // namespace cymempool

#endif
