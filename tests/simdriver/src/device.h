// Devices and contexts.
#pragma once

#include "core.h"

namespace sim {

// Attributes that the 12.0 header lacks, and one of our own.
constexpr int kPeerAccessSupported = -1;
constexpr int kHostNumaPagesSupported = 141;
constexpr int kHostNumaPoolsSupported = 142;
constexpr int kHostPoolsSupported = 144;
constexpr int kHostPagesSupported = 145;

struct Context {
  CUcontext handle = nullptr;
  uint64_t id = 0;
  int device = 0;
  bool active = false;
  int retained = 0;
  CUresult error = CUDA_SUCCESS;  // sticky: set by failed work, cleared only with the context
  uint32_t peers = 0;             // a bit for each device whose plain allocations it may touch
  Ref<Stream> legacy;
};

extern int device_count;
extern Table<CUcontext, Context>& contexts;
extern std::map<std::pair<int, int>, int>& attribute_overrides;  // by device and attribute

CUresult check_device(int device);
int device_attribute(int device, int attribute);
bool can_access_peer(int device, int peer);

// Physical memory of a device, or page-locked memory of kHost.
size_t capacity(int device);
size_t charged(int device);
CUresult charge(int device, size_t size);
void refund(int device, size_t size);

CUresult check_usable(const Context& context);
CUresult current_context(Ref<Context>& context);

}  // namespace sim
