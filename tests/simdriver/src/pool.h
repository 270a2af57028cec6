// Stream-ordered pools.
#pragma once

#include <set>

#include "memory.h"

namespace sim {

constexpr size_t kChunk = 32 * kMiB;  // what a pool reserves at a time

// Part of a pool that has been freed on a stream which has not got there yet.
struct PendingFree {
  size_t offset;
  size_t size;
  Mark mark;
};

struct Pool {
  ~Pool();

  CUmemoryPool handle = nullptr;
  CUmemPoolProps properties = {};
  int location = 0;  // a device or kHost
  bool managed = false;
  bool is_default = false;
  bool destroyed = false;
  bool imported = false;
  bool exported = false;
  size_t limit = 0;
  Access access;

  int reuse_policies[3] = {1, 1, 1};
  uint64_t release_threshold = 0;
  uint64_t reserved = 0;
  uint64_t reserved_high = 0;
  uint64_t used = 0;
  uint64_t used_high = 0;

  Ref<AddressRange> range;
  Ref<Pages> pages;
  int file = -1;  // if it can be shared

  bool is_host_accessible() const { return managed || location == kHost; }
  CUresult reserve_addresses(size_t size);
  CUresult take(size_t size, const Stream& stream, size_t& offset, Marks& after);
  void give_back(size_t offset, size_t size);
  void defer(const Ref<PendingFree>& block);
  void complete(const Ref<PendingFree>& block);
  void trim_to(size_t keep);

 private:
  CUresult take_idle(size_t size, size_t& offset);
  void add_hole(size_t offset, size_t size);
  void remove_hole(size_t offset, size_t size);

  std::map<size_t, size_t> holes_;                             // offset to size
  std::set<std::pair<size_t, size_t>> holes_by_size_;          // size and offset
  std::map<size_t, size_t> chunk_use_;                         // bytes in use in each chunk that has any
  std::set<size_t> idle_chunks_;                               // unused, but not yet discarded
  std::map<std::array<size_t, 3>, Ref<PendingFree>> pending_;  // by stream id, size and offset
};

extern Table<CUmemoryPool, Pool>& pools;

// Pool calls are all among those that capture modes forbid.
CUresult find_pool(CUmemoryPool handle, Ref<Pool>& pool);
CUresult current_pool(int device, Ref<Pool>& pool);
CUresult describe_pool(const CUmemPoolProps& properties, Pool& pool);
void trim_pools_to_thresholds();

Ref<Region> add_block(const Ref<Pool>& pool, size_t offset, size_t size);
void free_block(const Ref<Region>& block, const Ref<Stream>& stream);  // at once if there is no stream

CUresult create_shared_file(Pool& pool, size_t size);
// Abort if `block` was imported and its exporter has freed it; and let importers see an exporter's free.
void check_exporter_holds(const Region& block);
void withdraw_export(const Region& block);

}  // namespace sim
