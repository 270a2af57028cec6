// Creating and finding pools, and their attributes and access.
#include "capture.h"
#include "pool.h"

using namespace sim;

namespace sim {

Table<CUmemoryPool, Pool>& pools = *new Table<CUmemoryPool, Pool>{"pool"};

namespace {

// Where newer fields were carved from the reserved bytes of CUmemPoolProps.
constexpr size_t kMaxSizeOffset = 24;
constexpr size_t kUsageOffset = 32;
constexpr size_t kRdmaOffset = 34;

// The read-only attributes of CUDA 13.2.
enum { kAllocationType = 9, kHandleTypes, kLocationId, kLocationType, kMaxPoolSize, kDecompression };

using Place = std::array<int, 3>;  // allocation type, location type, location id
auto& default_pools = *new std::map<Place, Ref<Pool>>;
auto& chosen_pools = *new std::map<Place, Ref<Pool>>;

Place place_of(const CUmemPoolProps& properties) {
  int type = properties.location.type;
  return {properties.allocType, type,
          type == kHostLocation || type == kNoLocation ? 0 : properties.location.id};
}

CUmemPoolProps properties_for(const CUmemLocation& location, CUmemAllocationType type) {
  CUmemPoolProps properties = {};
  properties.allocType = type;
  properties.location = location;
  return properties;
}

CUmemPoolProps properties_for(int device) {
  CUmemLocation location = {};
  location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  location.id = device;
  return properties_for(location, CU_MEM_ALLOCATION_TYPE_PINNED);
}

size_t max_size_of(const CUmemPoolProps& properties) {
  size_t size;
  memcpy(&size, (const char*)&properties + kMaxSizeOffset, sizeof size);
  return size;
}

// A field that this driver does not know is a reserved byte, and must be zero.
CUresult check_reserved_bytes(const CUmemPoolProps& properties) {
  size_t known = driver_version >= 13040   ? kRdmaOffset + 1
                 : driver_version >= 12060 ? kRdmaOffset
                 : driver_version >= 12020 ? kUsageOffset
                                           : kMaxSizeOffset;
  auto* bytes = (const char*)&properties;
  REQUIRE(std::all_of(bytes + known, bytes + sizeof properties, [](char byte) { return byte == 0; }));
  return CUDA_SUCCESS;
}

CUresult check_supported(const Pool& pool) {
  int attribute = CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
  if (pool.managed) {
    attribute = CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS;
  } else if (int(pool.properties.location.type) == kHostLocation) {
    attribute = kHostPoolsSupported;
  } else if (pool.location == kHost && driver_version >= 12090) {
    attribute = kHostNumaPoolsSupported;
  }
  int device = std::max(pool.location, 0);
  int handle_types = device_attribute(device, CU_DEVICE_ATTRIBUTE_MEMPOOL_SUPPORTED_HANDLE_TYPES);
  bool supported = device_attribute(device, attribute) && !(pool.properties.handleTypes & ~handle_types);
  return supported ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

// Like the driver, a pool reserves addresses for twice the memory that it could ever hold.
size_t address_space_for(const Pool& pool) {
  size_t most = capacity(pool.managed ? kHost : pool.location);
  return round_up(2 * (pool.limit ? std::min(pool.limit, most) : most), kChunk);
}

CUresult default_pool(const CUmemPoolProps& properties, Ref<Pool>& pool) {
  pool = std::make_shared<Pool>();
  TRY(describe_pool(properties, *pool));
  Ref<Pool>& known = default_pools[place_of(properties)];
  if (!known) {
    TRY(pool->reserve_addresses(address_space_for(*pool)));
    pool->is_default = true;
    pool->handle = pools.add(pool);
    known = pool;
  }
  pool = known;
  return CUDA_SUCCESS;
}

CUresult chosen_or_default(const CUmemPoolProps& properties, Ref<Pool>& pool) {
  auto chosen = chosen_pools.find(place_of(properties));
  if (chosen == chosen_pools.end()) return default_pool(properties, pool);
  pool = chosen->second;
  return CUDA_SUCCESS;
}

CUresult get_pool(CUmemoryPool* handle, decltype(default_pool) choose, const CUmemPoolProps& properties) {
  REQUIRE(handle);
  Ref<Pool> pool;
  TRY(choose(properties, pool));
  *handle = pool->handle;
  return CUDA_SUCCESS;
}

CUresult set_pool(CUmemoryPool handle, const CUmemPoolProps& properties) {
  Ref<Pool> pool;
  TRY(pools.find(handle, pool));
  REQUIRE(!pool->imported && place_of(pool->properties) == place_of(properties));
  chosen_pools[place_of(properties)] = pool;
  if (pool->is_default) chosen_pools.erase(place_of(properties));
  return CUDA_SUCCESS;
}

template <class T>
CUresult put(void* destination, T value) {
  memcpy(destination, &value, sizeof value);
  return CUDA_SUCCESS;
}

CUresult get_creation_attribute(const Pool& pool, int attribute, void* value) {
  REQUIRE(driver_version >= 13020);
  switch (attribute) {
    case kAllocationType: return put<int>(value, pool.properties.allocType);
    case kHandleTypes: return put<int>(value, pool.imported ? 0 : pool.properties.handleTypes);
    case kLocationId: return put<int>(value, pool.properties.location.id);
    case kLocationType: return put<int>(value, pool.properties.location.type);
    case kMaxPoolSize: return put<uint64_t>(value, pool.limit);
    case kDecompression: return put<int>(value, 0);
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult check_pool_grant(const Pool& pool, const CUmemAccessDesc& grant) {
  REQUIRE(grant.location.type == CU_MEM_LOCATION_TYPE_DEVICE);
  REQUIRE(grant.flags == CU_MEM_ACCESS_FLAGS_PROT_NONE || grant.flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  int device = grant.location.id;
  TRY(check_device(device));
  if (pool.managed) return CUDA_ERROR_NOT_SUPPORTED;
  if (pool.location == kHost) return CUDA_SUCCESS;
  bool possible = grant.flags ? device == pool.location || can_access_peer(device, pool.location)
                              : device != pool.location;
  return possible ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

}  // namespace

CUresult describe_pool(const CUmemPoolProps& properties, Pool& pool) {
  TRY(check_reserved_bytes(properties));
  pool.properties = properties;
  pool.limit = round_up(std::min(max_size_of(properties), SIZE_MAX - kChunk), kChunk);
  pool.managed = int(properties.allocType) == kManagedAllocation;
  if (pool.managed) {
    REQUIRE(driver_version >= 13000 && !properties.handleTypes && !pool.limit);
    pool.access.flags.fill(CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  } else {
    REQUIRE(properties.allocType == CU_MEM_ALLOCATION_TYPE_PINNED);
    REQUIRE(int(properties.location.type) != kHostLocation || !properties.handleTypes);
  }
  if (!pool.managed || int(properties.location.type) != kNoLocation) {
    TRY(resolve_location(properties.location, pool.location));
  }
  pool.access[pool.location] = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  return check_supported(pool);
}

CUresult find_pool(CUmemoryPool handle, Ref<Pool>& pool) {
  TRY(pools.find(handle, pool));
  return refuse_if_unsafe();
}

CUresult current_pool(int device, Ref<Pool>& pool) { return chosen_or_default(properties_for(device), pool); }

void trim_pools_to_thresholds() {
  for (const auto& [handle, pool] : pools.live) pool->trim_to(pool->release_threshold);
}

}  // namespace sim

API cuMemPoolCreate(CUmemoryPool* handle, const CUmemPoolProps* properties) {
  ENTER();
  TRY(refuse_if_unsafe());
  REQUIRE(handle && properties);
  auto pool = std::make_shared<Pool>();
  TRY(describe_pool(*properties, *pool));
  size_t size = address_space_for(*pool);
  if (properties->handleTypes) TRY(create_shared_file(*pool, size));
  TRY(pool->reserve_addresses(size));
  *handle = pool->handle = pools.add(pool);
  return CUDA_SUCCESS;
}

API cuMemPoolDestroy(CUmemoryPool handle) {
  ENTER();
  Ref<Pool> pool;
  TRY(find_pool(handle, pool));
  REQUIRE(!pool->is_default);
  auto chosen = chosen_pools.find(place_of(pool->properties));
  if (chosen != chosen_pools.end() && chosen->second == pool) chosen_pools.erase(chosen);
  pool->destroyed = true;
  pools.live.erase(handle);
  return CUDA_SUCCESS;
}

API cuMemPoolTrimTo(CUmemoryPool handle, size_t keep) {
  ENTER();
  Ref<Pool> pool;
  TRY(find_pool(handle, pool));
  pool->trim_to(keep);
  return CUDA_SUCCESS;
}

API cuMemPoolGetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute, void* value) {
  ENTER();
  Ref<Pool> pool;
  TRY(find_pool(handle, pool));
  REQUIRE(value);
  switch (int(attribute)) {
    case CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES:
    case CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC:
    case CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES:
      return put(value, pool->reuse_policies[attribute - 1]);
    case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD: return put(value, pool->release_threshold);
    case CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT: return put(value, pool->reserved);
    case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH: return put(value, pool->reserved_high);
    case CU_MEMPOOL_ATTR_USED_MEM_CURRENT: return put(value, pool->used);
    case CU_MEMPOOL_ATTR_USED_MEM_HIGH: return put(value, pool->used_high);
    default: return get_creation_attribute(*pool, attribute, value);
  }
}

API cuMemPoolSetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute, void* value) {
  ENTER();
  Ref<Pool> pool;
  TRY(find_pool(handle, pool));
  REQUIRE(value);
  switch (int(attribute)) {
    case CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES:
    case CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC:
    case CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES:
      pool->reuse_policies[attribute - 1] = *(int*)value != 0;
      return CUDA_SUCCESS;
    case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD:
      pool->release_threshold = *(cuuint64_t*)value;
      return CUDA_SUCCESS;
    case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH:
      REQUIRE(*(cuuint64_t*)value == 0);
      pool->reserved_high = pool->reserved;
      return CUDA_SUCCESS;
    case CU_MEMPOOL_ATTR_USED_MEM_HIGH:
      REQUIRE(*(cuuint64_t*)value == 0);
      pool->used_high = pool->used;
      return CUDA_SUCCESS;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

API cuMemPoolSetAccess(CUmemoryPool handle, const CUmemAccessDesc* grants, size_t count) {
  ENTER();
  Ref<Pool> pool;
  TRY(find_pool(handle, pool));
  REQUIRE(grants || !count);
  for (size_t i = 0; i < count; ++i) TRY(check_pool_grant(*pool, grants[i]));
  for (size_t i = 0; i < count; ++i) pool->access[grants[i].location.id] = grants[i].flags;
  return CUDA_SUCCESS;
}

API cuMemPoolGetAccess(CUmemAccess_flags* flags, CUmemoryPool handle, CUmemLocation* location) {
  ENTER();
  Ref<Pool> pool;
  TRY(find_pool(handle, pool));
  REQUIRE(flags && location);
  int accessor;
  TRY(resolve_location(*location, accessor));
  *flags = CUmemAccess_flags(pool->access[accessor]);
  return CUDA_SUCCESS;
}

API cuDeviceGetDefaultMemPool(CUmemoryPool* handle, CUdevice device) {
  ENTER();
  return get_pool(handle, default_pool, properties_for(device));
}

API cuDeviceGetMemPool(CUmemoryPool* handle, CUdevice device) {
  ENTER();
  return get_pool(handle, chosen_or_default, properties_for(device));
}

API cuDeviceSetMemPool(CUdevice device, CUmemoryPool handle) {
  ENTER();
  TRY(check_device(device));
  return set_pool(handle, properties_for(device));
}

API cuMemGetDefaultMemPool(CUmemoryPool* handle, CUmemLocation* location, CUmemAllocationType type) {
  ENTER();
  REQUIRE(location);
  return get_pool(handle, default_pool, properties_for(*location, type));
}

API cuMemGetMemPool(CUmemoryPool* handle, CUmemLocation* location, CUmemAllocationType type) {
  ENTER();
  REQUIRE(location);
  return get_pool(handle, chosen_or_default, properties_for(*location, type));
}

API cuMemSetMemPool(CUmemLocation* location, CUmemAllocationType type, CUmemoryPool handle) {
  ENTER();
  REQUIRE(location);
  return set_pool(handle, properties_for(*location, type));
}
