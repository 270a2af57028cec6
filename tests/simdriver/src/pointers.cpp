// What the driver can tell about a pointer.
#include "pool.h"

using namespace sim;

namespace sim {
namespace {

template <class T>
CUresult answer(void* destination, T value) {
  REQUIRE(destination);
  memcpy(destination, &value, sizeof value);
  return CUDA_SUCCESS;
}

int handle_types_of(const Region& region) {
  if (region.physical) return properties_of(*region.physical).requestedHandleTypes;
  return region.pool ? region.pool->properties.handleTypes : 0;
}

int ordinal_of(const Region& region) {
  return region.context ? region.context->device : std::max(region.location, 0);
}

bool is_rdma_capable(const Region& region) {
  if (region.physical) return properties_of(*region.physical).allocFlags.gpuDirectRDMACapable;
  return region.kind == Region::kDevice &&
         device_attribute(region.location, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED);
}

// For a mapping this is the whole reservation.
std::pair<uintptr_t, size_t> range_of(const Region& region) {
  if (region.kind == Region::kMapping) return {region.range->base, region.range->size};
  return {region.base, region.size};
}

// With no region, the answer is the one for memory that the driver does not know.
CUresult describe_pointer(Region* region, uintptr_t address, CUpointer_attribute attribute, void* value) {
  switch (int(attribute)) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return answer(value, region && region->context ? region->context->handle : nullptr);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      if (!region) return answer(value, 0);
      return answer<int>(
          value, region->location == kHost && !region->managed ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: return answer(value, region ? address : 0);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
      return answer(value, !region || region->is_host_accessible() ? address : 0);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID: return answer(value, region ? region->id : 0);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: return answer<int>(value, region && region->managed);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return answer<int>(value, region ? ordinal_of(*region) : CU_DEVICE_INVALID);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      return answer<int>(value, region && region->kind == Region::kDevice);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: return answer(value, region ? range_of(*region).first : 0);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: return answer(value, region ? range_of(*region).second : 0);
    case CU_POINTER_ATTRIBUTE_MAPPED: return answer<int>(value, region != nullptr);
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
      return answer(value, region ? handle_types_of(*region) : 0);
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
      return answer<int>(value, region && is_rdma_capable(*region));
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
      return answer(value, region && region->pool ? region->pool->handle : nullptr);
    default: die("pointer attribute %d is not simulated", int(attribute));
  }
}

}  // namespace
}  // namespace sim

API cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  ENTER();
  Ref<Region> region = region_at(pointer);
  REQUIRE(region && (attribute != CU_POINTER_ATTRIBUTE_HOST_POINTER || region->is_host_accessible()));
  return describe_pointer(region.get(), pointer, attribute, value);
}

API cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                           CUdeviceptr pointer) {
  ENTER();
  REQUIRE(count && attributes && values);
  Ref<Region> region = region_at(pointer);
  for (unsigned i = 0; i < count; ++i) TRY(describe_pointer(region.get(), pointer, attributes[i], values[i]));
  return CUDA_SUCCESS;
}

API cuMemGetAddressRange_v2(CUdeviceptr* base, size_t* size, CUdeviceptr pointer) {
  ENTER();
  Ref<Context> context;
  TRY(current_context(context));
  Ref<Region> region = region_at(pointer);
  if (!region) return CUDA_ERROR_NOT_FOUND;
  if (base) *base = region->base;
  if (size) *size = region->size;
  return CUDA_SUCCESS;
}

API cuMemHostGetDevicePointer_v2(CUdeviceptr* pointer, void* host, unsigned flags) {
  ENTER();
  Ref<Context> context;
  TRY(current_context(context));
  Ref<Region> region = region_at((uintptr_t)host);
  REQUIRE(pointer && !flags && region && region->is_host_accessible());
  *pointer = (uintptr_t)host;
  return CUDA_SUCCESS;
}
