// cuInit, and what devices there are: their properties and how much of their memory is taken.
#include <cstdio>

#include "device.h"

using namespace sim;

namespace sim {

int device_count = 0;
std::map<std::pair<int, int>, int>& attribute_overrides = *new std::map<std::pair<int, int>, int>;

namespace {

constexpr size_t kPinnedCapacity = size_t{64} << 30;

size_t device_capacity;
size_t charged_bytes[kMaxDevices + 1];  // the host comes first
int physical_index[kMaxDevices];

size_t setting(const char* name, size_t otherwise) {
  const char* text = getenv(name);
  if (!text) return otherwise;
  char* end;
  size_t value = strtoull(text, &end, 10);
  if (end == text || *end) die("%s must be a whole number, not '%s'", name, text);
  return value;
}

// The list in CUDA_VISIBLE_DEVICES ends at its first invalid entry.
void find_devices() {
  size_t installed = setting("SIMDRIVER_DEVICES", 2);
  if (installed > kMaxDevices) die("SIMDRIVER_DEVICES must be at most %d", kMaxDevices);
  device_capacity = setting("SIMDRIVER_MEMORY", size_t{4} << 30);
  device_count = 0;
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  while (size_t(device_count) < installed) {
    long index = device_count;
    if (visible) {
      char* end;
      index = strtol(visible, &end, 10);
      if (end == visible || index < 0 || size_t(index) >= installed) break;
      if (std::count(physical_index, physical_index + device_count, index)) break;
      visible = *end == ',' ? end + 1 : "";
    }
    physical_index[device_count++] = index;
  }
}

int last_attribute() {
  constexpr std::pair<int, int> since[] = {{13040, 161}, {13020, 148}, {13000, 147}, {12090, 143},
                                           {12080, 140}, {12050, 135}, {12020, 134}};
  for (auto [version, last] : since) {
    if (driver_version >= version) return last;
  }
  return 129;
}

}  // namespace

CUresult check_device(int device) {
  return device >= 0 && device < device_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

int device_attribute(int device, int attribute) {
  if (attribute > last_attribute()) return 0;
  auto overridden = attribute_overrides.find({device, attribute});
  if (overridden != attribute_overrides.end()) return overridden->second;
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return 1024;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 132;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return 9;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: return physical_index[device] + 1;
    case CU_DEVICE_ATTRIBUTE_MEMPOOL_SUPPORTED_HANDLE_TYPES: return CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
    case kHostNumaPagesSupported:
    case kHostNumaPoolsSupported:
    case kHostPoolsSupported:
    case kHostPagesSupported:
    case kPeerAccessSupported: return 1;
    default: return 0;
  }
}

bool can_access_peer(int device, int peer) {
  return device != peer && device_attribute(device, kPeerAccessSupported) &&
         device_attribute(peer, kPeerAccessSupported);
}

size_t capacity(int device) { return device == kHost ? kPinnedCapacity : device_capacity; }
size_t charged(int device) { return charged_bytes[device + 1]; }
void refund(int device, size_t size) { charged_bytes[device + 1] -= size; }

CUresult charge(int device, size_t size) {
  if (size > capacity(device) - charged(device)) return CUDA_ERROR_OUT_OF_MEMORY;
  charged_bytes[device + 1] += size;
  return CUDA_SUCCESS;
}

}  // namespace sim

API cuInit(unsigned flags) {
  ENTER_AS(Need::kAlive);
  REQUIRE(flags == 0);
  if (initialized) return CUDA_SUCCESS;
  find_devices();
  if (device_count == 0) return CUDA_ERROR_NO_DEVICE;
  watch_exit_and_fork();
  initialized = true;
  return CUDA_SUCCESS;
}

API cuDeviceGetCount(int* count) {
  ENTER();
  REQUIRE(count);
  *count = device_count;
  return CUDA_SUCCESS;
}

API cuDeviceGet(CUdevice* device, int ordinal) {
  ENTER();
  REQUIRE(device);
  TRY(check_device(ordinal));
  *device = ordinal;
  return CUDA_SUCCESS;
}

API cuDeviceGetName(char* name, int length, CUdevice device) {
  ENTER();
  REQUIRE(name && length > 0);
  TRY(check_device(device));
  snprintf(name, length, "Simulated GPU %d", physical_index[device]);
  return CUDA_SUCCESS;
}

API cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  ENTER();
  REQUIRE(uuid);
  TRY(check_device(device));
  memset(uuid->bytes, 0x51, sizeof uuid->bytes);
  uuid->bytes[sizeof uuid->bytes - 1] = physical_index[device];
  return CUDA_SUCCESS;
}

API cuDeviceTotalMem_v2(size_t* size, CUdevice device) {
  ENTER();
  REQUIRE(size);
  TRY(check_device(device));
  *size = capacity(device);
  return CUDA_SUCCESS;
}

API cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  ENTER();
  TRY(check_device(device));
  REQUIRE(value && int(attribute) > 0 && int(attribute) <= last_attribute());
  *value = device_attribute(device, attribute);
  return CUDA_SUCCESS;
}

API cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  ENTER();
  REQUIRE(can);
  TRY(check_device(device));
  TRY(check_device(peer));
  *can = can_access_peer(device, peer);
  return CUDA_SUCCESS;
}

API cuMemGetInfo_v2(size_t* available, size_t* total) {
  ENTER();
  Ref<Context> context;
  TRY(current_context(context));
  if (available) *available = capacity(context->device) - charged(context->device);
  if (total) *total = capacity(context->device);
  return CUDA_SUCCESS;
}
