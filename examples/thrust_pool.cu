// cymempool.hpp in both directions. thrust_pool.py builds this and calls it.
#define LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE  // CCCL before 3.1 needs it

#include <thrust/device_allocator.h>
#include <thrust/device_vector.h>
#include <thrust/execution_policy.h>
#include <thrust/reduce.h>

#include <cymempool.hpp>

using device_resource = cymempool::resource<cuda::mr::device_accessible>;

#if CCCL_VERSION < 3001000
static_assert(cuda::mr::async_resource_with<device_resource, cuda::mr::device_accessible>);
#else
static_assert(cuda::mr::resource_with<device_resource, cuda::mr::device_accessible>);
#endif

// Thrust on a pool: both the vector and the temporaries of `reduce` come from it. -1 is out of memory.
extern "C" long sum_of_sevens(const cymempool_allocator* pool, long count) try {
  cymempool::thrust_allocator<long> allocator(pool);
  thrust::device_vector<long, decltype(allocator)> numbers(count, 7, allocator);
  cymempool::thrust_allocator<char> temporaries(pool);
  return thrust::reduce(thrust::cuda::par(temporaries), numbers.begin(), numbers.end());
} catch (const std::bad_alloc&) {
  return -1;
}

// A libcu++ resource on a pool: fill some of its memory, and read a byte back.
extern "C" int round_trip(const cymempool_allocator* pool, cudaStream_t stream, int byte) {
  device_resource resource(pool);
  unsigned char seen = 0;
  void* ptr = resource.allocate(cuda::stream_ref(stream), 4096);
  cudaMemsetAsync(ptr, byte, 4096, stream);
  cudaMemcpyAsync(&seen, ptr, 1, cudaMemcpyDeviceToHost, stream);
  resource.deallocate(cuda::stream_ref(stream), ptr, 4096);
  cudaStreamSynchronize(stream);
  return seen;
}

// The other way: C++ allocators of device 0, as tables for cymempool.adapt().
struct async_resource {
  void* allocate(cuda::stream_ref stream, size_t size, size_t) {
    void* ptr = nullptr;
    if (cudaMallocAsync(&ptr, size, stream.get()) != cudaSuccess) {
      cudaGetLastError();
      throw std::bad_alloc();
    }
    return ptr;
  }
  void deallocate(cuda::stream_ref stream, void* ptr, size_t, size_t) { cudaFreeAsync(ptr, stream.get()); }

  void* allocate_sync(size_t size, size_t alignment) {
    void* ptr = allocate(cudaStreamPerThread, size, alignment);
    cudaStreamSynchronize(cudaStreamPerThread);
    return ptr;
  }
  void deallocate_sync(void* ptr, size_t, size_t) { cudaFreeAsync(ptr, cudaStreamPerThread); }
};

extern "C" const cymempool_allocator* table_of_resource() {
  static cymempool::resource_table adapter(async_resource{}, 0);
  return adapter.table();
}

extern "C" const cymempool_allocator* table_of_thrust_allocator() {
  static cymempool::allocator_table adapter(thrust::device_allocator<char>{}, 0);
  return adapter.table();
}
