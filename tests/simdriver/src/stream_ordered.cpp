// Allocating and freeing in stream order: from a pool, or for the graph if the stream is capturing.
#include "capture.h"
#include "pool.h"

using namespace sim;

namespace sim {
namespace {

CUresult add_empty_node(const Ref<Stream>& stream) {
  return issue(stream, [](Work&) { return CUDA_SUCCESS; });
}

CUresult allocate_for_graph(const Pool& pool, size_t size, const Ref<Stream>& stream, Ref<Region>& region) {
  if (pool.is_host_accessible()) return CUDA_ERROR_NOT_SUPPORTED;
  TRY(allocate_plain(Region::kGraph, pool.location, size, region));
  auto allocation = std::make_shared<GraphAllocation>();
  allocation->region = region;
  region->graph_allocation = allocation;
  graphs.live[stream->capture->graph]->allocations.push_back(allocation);
  return add_empty_node(stream);
}

CUresult allocate_block(const Ref<Pool>& pool, size_t size, const Ref<Stream>& stream, Ref<Region>& block) {
  if (size > pool->range->size) return CUDA_ERROR_OUT_OF_MEMORY;
  size_t offset;
  Marks after;
  TRY(pool->take(round_up(size, kBlockAlignment), *stream, offset, after));
  pool->used += size;
  pool->used_high = std::max(pool->used_high, pool->used);
  block = add_block(pool, offset, size);
  block->state = Region::kPromised;
  auto arrive = [block](CUresult) {
    if (block->state == Region::kPromised) block->state = Region::kLive;
  };
  submit(stream, {Work::kNote, arrive, after});
  return CUDA_SUCCESS;
}

CUresult allocate_async(CUdeviceptr* pointer, size_t size, const Ref<Pool>& pool, const Ref<Stream>& stream) {
  REQUIRE(pointer);
  if (!stream->capture) TRY(refuse_if_unsafe());
  if (pool->imported) return CUDA_ERROR_NOT_PERMITTED;
  *pointer = 0;
  if (!size) return CUDA_SUCCESS;
  Ref<Region> region;
  TRY(stream->capture ? allocate_for_graph(*pool, size, stream, region)
                      : allocate_block(pool, size, stream, region));
  *pointer = region->base;
  return CUDA_SUCCESS;
}

CUresult free_for_graph(const Region& region, const Ref<Stream>& stream) {
  Ref<GraphAllocation> allocation = region.graph_allocation.lock();
  if (stream->capture) {
    REQUIRE(!allocation->freed_in_graph);
    auto& own = graphs.live[stream->capture->graph]->allocations;
    if (!std::count(own.begin(), own.end(), allocation)) die("freeing in another graph is not simulated");
    allocation->freed_in_graph = true;
    return add_empty_node(stream);
  }
  REQUIRE(allocation->outstanding);
  allocation->outstanding.reset();
  submit(stream, {Work::kNote, [allocation](CUresult) {}});
  return CUDA_SUCCESS;
}

void retire_block(Region& block) {
  if (block.pool->imported) {
    check_exporter_holds(block);
  } else {
    withdraw_export(block);
  }
  retire(block);
}

}  // namespace

Ref<Region> add_block(const Ref<Pool>& pool, size_t offset, size_t size) {
  auto block = std::make_shared<Region>();
  block->kind = Region::kPooled;
  block->base = pool->range->base + offset;
  block->size = size;
  block->location = pool->location;
  block->managed = pool->managed;
  block->pool = pool;
  block->page_offset = offset;
  if (!pool->is_host_accessible()) block->pages = pool->pages;
  return regions[block->base] = block;
}

void free_block(const Ref<Region>& block, const Ref<Stream>& stream) {
  Pool& pool = *block->pool;
  // Documented as allowed, but driver 580 crashes in a later pool call.
  if (pool.destroyed) die("%p is freed into a destroyed pool", (void*)block->base);
  regions.erase(block->base);
  size_t size = 0;  // an importer has nothing to give back
  if (!pool.imported) {
    pool.used -= block->size;
    size = round_up(block->size, kBlockAlignment);
  }
  if (!stream) {
    retire_block(*block);
    if (size) pool.give_back(block->page_offset, size);
    return;
  }
  auto pending =
      std::make_shared<PendingFree>(PendingFree{block->page_offset, size, {stream, stream->submitted + 1}});
  if (size) pool.defer(pending);
  auto arrive = [block, pending](CUresult) {
    if (block->state == Region::kPromised) {
      die("%p was freed on a stream that did not wait for its allocation", (void*)block->base);
    }
    retire_block(*block);
    block->pool->complete(pending);
  };
  submit(stream, {Work::kNote, arrive});
}

}  // namespace sim

API cuMemAllocAsync(CUdeviceptr* pointer, size_t size, CUstream handle) {
  ENTER();
  Ref<Stream> stream;
  Ref<Pool> pool;
  TRY(use_stream(handle, stream));
  TRY(current_pool(stream->context->device, pool));
  return allocate_async(pointer, size, pool, stream);
}

API cuMemAllocFromPoolAsync(CUdeviceptr* pointer, size_t size, CUmemoryPool pool_handle, CUstream handle) {
  ENTER();
  Ref<Stream> stream;
  Ref<Pool> pool;
  TRY(use_stream(handle, stream));
  TRY(pools.find(pool_handle, pool));
  return allocate_async(pointer, size, pool, stream);
}

API cuMemFreeAsync(CUdeviceptr pointer, CUstream handle) {
  ENTER();
  Ref<Stream> stream;
  TRY(use_stream(handle, stream));
  if (!pointer) return CUDA_SUCCESS;
  if (!stream->capture) TRY(refuse_if_unsafe());
  Ref<Region> region = region_at(pointer);
  REQUIRE(region && region->base == pointer);
  if (region->kind == Region::kGraph) return free_for_graph(*region, stream);
  REQUIRE(!stream->capture);
  if (region->kind == Region::kPooled) {
    free_block(region, stream);
    return CUDA_SUCCESS;
  }
  REQUIRE(region->kind == Region::kDevice);
  regions.erase(pointer);
  submit(stream, {Work::kNote, [region](CUresult) { retire(*region); }});
  return CUDA_SUCCESS;
}
