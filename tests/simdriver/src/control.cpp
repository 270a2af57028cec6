// The controls that tests reach through control.py: counts, injected faults, hooks and device errors.
#include <cstdio>
#include <string>

#include "capture.h"
#include "pool.h"

using namespace sim;

namespace sim {
namespace {

struct Fault {
  std::string name;    // empty for any function
  std::string spared;  // names, each with a space on both sides
  CUresult code;
  int64_t to_skip;
  int64_t to_fail;  // negative for no end
  std::string fired_on = {};

  bool applies_to(std::string_view function) const {
    if (!name.empty()) return name == function;
    return spared.find(" " + std::string(function) + " ") == std::string::npos;
  }
};

auto& call_counts = *new std::map<std::string_view, uint64_t>;
auto& faults = *new std::map<uint64_t, Fault>;
auto& armed = *new std::vector<Fault*>;
auto& hooks = *new std::list<std::pair<std::string, void (*)()>>;

void run_hook(std::string_view name) {
  auto found = std::find_if(hooks.begin(), hooks.end(), [&](const auto& hook) { return hook.first == name; });
  if (found == hooks.end()) return;
  auto hook = found->second;
  hooks.erase(found);
  Unlock unlock;
  hook();
}

template <class Predicate>
size_t count_regions(Predicate wanted) {
  return std::count_if(regions.begin(), regions.end(),
                       [&](const auto& entry) { return wanted(*entry.second); });
}

size_t count_regions(Region::Kind kind) {
  return count_regions([&](const Region& region) { return region.kind == kind && !region.unobserved; });
}

// Memory that the program could give back: neither the tests' scratch nor what default pools keep in hand.
size_t held_bytes(int location) {
  size_t bytes = charged(location);
  for (const auto& [base, region] : regions) {
    if (region->unobserved && region->location == location) bytes -= region->charge;
  }
  for (const auto& [handle, pool] : pools.live) {
    if (pool->is_default && !pool->managed && pool->location == location)
      bytes -= pool->reserved - pool->used;
  }
  return bytes;
}

}  // namespace

CUresult observe(std::string_view name) {
  ++call_counts[name];
  run_hook(name);
  for (Fault* fault : armed) {
    if (!fault->to_fail || !fault->applies_to(name) || fault->to_skip-- > 0) continue;
    --fault->to_fail;
    if (fault->fired_on.empty()) fault->fired_on = name;
    return fault->code;
  }
  return CUDA_SUCCESS;
}

}  // namespace sim

// Calls a driver function out of sight of counts, faults and hooks. Every argument is an integer or a
// pointer, so surplus ones are harmless in the calling conventions that CUDA supports.
extern "C" CUresult simCallUnobserved(CUresult (*function)(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t,
                                                           uint64_t, uint64_t, uint64_t),
                                      uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t e, uint64_t f,
                                      uint64_t g, uint64_t h) {
  Thread& thread = this_thread();
  thread.unobserved = true;
  CUresult status = function(a, b, c, d, e, f, g, h);
  thread.unobserved = false;
  return status;
}

extern "C" uint64_t simCalls(const char* name) {
  Lock lock;
  uint64_t total = 0;
  for (const auto& [function, count] : call_counts) total += !name || function == name ? count : 0;
  return total;
}

extern "C" uint64_t simAddFault(const char* name, const char* spared, int code, int64_t after,
                                int64_t times) {
  Lock lock;
  uint64_t id = next_id();
  armed.push_back(&faults.emplace(id, Fault{name, spared, CUresult(code), after, times}).first->second);
  return id;
}

extern "C" void simFaultFiredOn(uint64_t id, char* name, size_t size) {
  Lock lock;
  snprintf(name, size, "%s", faults.at(id).fired_on.c_str());
}

extern "C" void simDisarmFault(uint64_t id) {
  Lock lock;
  armed.erase(std::remove(armed.begin(), armed.end(), &faults.at(id)), armed.end());
}

extern "C" void simClearFaults() {
  Lock lock;
  armed.clear();
  hooks.clear();
}

extern "C" void simAddHook(const char* name, void (*hook)()) {
  Lock lock;
  hooks.emplace_back(name, hook);
}

extern "C" void simSetAttribute(int device, int attribute, int value) {
  Lock lock;
  attribute_overrides[{device, attribute}] = value;
}

extern "C" void simClearAttributes() {
  Lock lock;
  attribute_overrides.clear();
}

extern "C" CUresult simFailStream(CUstream handle, int code) {
  Lock lock;
  Ref<Stream> stream;
  TRY(use_stream(handle, stream));
  return issue(stream, [=, context = stream->context](Work& work) {
    work = {Work::kDevice, [=](CUresult) { context->error = CUresult(code); }};
    return CUDA_SUCCESS;
  });
}

extern "C" int simSettle(int seconds) {
  Lock lock;
  return settle(seconds);
}

// Writes the counts of live objects as JSON.
extern "C" void simLive(char* text, size_t size) {
  Lock lock;
  size_t created_pools = 0, device_bytes = 0;
  for (const auto& [handle, pool] : pools.live) created_pools += !pool->is_default;
  for (int device = 0; device < device_count; ++device) device_bytes += held_bytes(device);
  snprintf(text, size,
           R"({"streams": %zu, "events": %zu, "captures": %zu, "graphs": %zu, "graph_executables": %zu,
               "user_objects": %zu, "pools": %zu, "pool_allocations": %zu, "graph_allocations": %zu,
               "device_allocations": %zu, "managed_allocations": %zu, "pinned_allocations": %zu,
               "address_ranges": %zu, "memory_handles": %zu, "mappings": %zu,
               "device_bytes": %zu, "pinned_bytes": %zu})",
           streams.live.size(), events.live.size(), captures.size(), graphs.live.size(),
           executables.live.size(), live_user_objects(), created_pools, count_regions(Region::kPooled),
           count_regions(Region::kGraph), count_regions(Region::kDevice), count_regions(Region::kManaged),
           count_regions(Region::kPinned), live_reservations(), live_physical_handles(),
           count_regions(Region::kMapping), device_bytes, held_bytes(kHost));
}
