// What every entry point shares: the one lock, handle tables, and the ways to refuse or abort.
//
// All state is guarded by the lock and is never destroyed, because threads outlive exit handlers. Nothing
// throws: a sanitizer preloaded into Python cannot intercept exceptions from a C++ runtime loaded later.
// Whatever is newer than CUDA 12.0 is spelled as a number, so any header can simulate any driver.
#pragma once

#include <cuda.h>
#include <pthread.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <string_view>
#include <vector>

#define API extern "C" CUresult
#define TRY(expression) \
  if (CUresult failure = (expression)) return failure
#define REQUIRE(condition) \
  if (!(condition)) return CUDA_ERROR_INVALID_VALUE
#define ENTER_AS(need)            \
  sim::Call call(__func__, need); \
  TRY(call.status)
#define ENTER() ENTER_AS(sim::Need::kInitialized)

namespace sim {

template <class T>
using Ref = std::shared_ptr<T>;

constexpr int kHost = -1;
constexpr int kMaxDevices = 16;
constexpr size_t kMiB = 1 << 20;

// Linked in last, together with the list of symbols that this version exports.
extern const int driver_version;
extern bool initialized;
extern bool exiting;

constexpr size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

[[noreturn]] void die(const char* format, ...) __attribute__((format(printf, 1, 2)));

struct Lock {
  Lock();
  ~Lock();
  Lock(const Lock&) = delete;
};

struct Unlock {
  Unlock();
  ~Unlock();
  Unlock(const Unlock&) = delete;
};

class Signal {
 public:
  void wait();
  void wait_for(long microseconds);
  void notify() { pthread_cond_broadcast(&condition_); }

 private:
  pthread_cond_t condition_ = PTHREAD_COND_INITIALIZER;
};

enum class Need { kNothing, kAlive, kInitialized };

// Holds the lock for one driver call. `status` is not SUCCESS when the call must fail before it begins.
struct Call : Lock {
  Call(std::string_view symbol, Need need);
  CUresult status = CUDA_SUCCESS;
};

struct Context;
struct Stream;

struct Thread {
  uint64_t id = 0;
  std::vector<Ref<Context>> contexts;
  std::map<uint64_t, Ref<Stream>> default_streams;  // by context id
  CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  bool runs_callbacks = false;
  bool unobserved = false;
};

Thread& this_thread();
void start_thread(void* (*body)(void*), void* argument);
void watch_exit_and_fork();
uint64_t next_id();

// Counts the call, runs its hook, and returns the fault injected into it, if any.
CUresult observe(std::string_view name);

// Handles are not addresses of anything, so following one faults.
template <class Handle, class T>
struct Table {
  const char* kind;
  std::map<Handle, Ref<T>> live = {};

  Handle add(Ref<T> object) {
    Handle handle = (Handle)(uintptr_t{0x51} << 48 | next_id() << 4);
    live[handle] = std::move(object);
    return handle;
  }

  CUresult find(Handle handle, Ref<T>& object, CUresult if_null = CUDA_ERROR_INVALID_VALUE) const {
    if (!handle) return if_null;
    auto found = live.find(handle);
    if (found == live.end()) die("%s %p was destroyed, or never existed", kind, (void*)handle);
    object = found->second;
    return CUDA_SUCCESS;
  }

  template <class Predicate>
  void remove_if(Predicate doomed) {
    for (auto at = live.begin(); at != live.end();) at = doomed(*at->second) ? live.erase(at) : std::next(at);
  }
};

}  // namespace sim
