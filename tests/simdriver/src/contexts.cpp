// Primary and created contexts, and each thread's stack of them.
#include "capture.h"
#include "pool.h"

using namespace sim;

struct CUctxCreateParams_st;

namespace sim {

Table<CUcontext, Context>& contexts = *new Table<CUcontext, Context>{"context"};

namespace {

Context* primaries[kMaxDevices];

Ref<Context> new_context(int device) {
  auto context = std::make_shared<Context>();
  context->device = device;
  context->handle = contexts.add(context);
  return context;
}

Ref<Context> primary_context(int device) {
  if (!primaries[device]) primaries[device] = new_context(device).get();
  return contexts.live[primaries[device]->handle];
}

void activate(const Ref<Context>& context) {
  context->id = next_id();
  context->active = true;
  context->error = CUDA_SUCCESS;
  context->peers = 0;
  context->legacy = new_stream(context, CU_STREAM_DEFAULT);
}

// Pool allocations and mapped pages belong to no context, and survive.
CUresult deactivate(Context& context) {
  if (!context.active) return CUDA_SUCCESS;
  TRY(wait_for(unfinished_work(&context)));
  streams.remove_if([&](Stream& stream) { return stream.context.get() == &context; });
  events.remove_if([&](Event& event) { return event.context.get() == &context; });
  release_regions_of(context);
  context.active = false;
  context.legacy.reset();
  return CUDA_SUCCESS;
}

CUresult create_context(CUcontext* handle, int device) {
  REQUIRE(handle);
  TRY(check_device(device));
  Ref<Context> context = new_context(device);
  activate(context);
  this_thread().contexts.push_back(context);
  *handle = context->handle;
  return CUDA_SUCCESS;
}

CUresult given_or_current(CUcontext handle, Ref<Context>& context) {
  if (handle) {
    TRY(contexts.find(handle, context));
  } else {
    auto& stack = this_thread().contexts;
    if (stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
    context = stack.back();
  }
  return context->active ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

CUresult get_device(CUdevice* device, CUcontext handle) {
  REQUIRE(device);
  Ref<Context> context;
  TRY(given_or_current(handle, context));
  *device = context->device;
  return CUDA_SUCCESS;
}

CUresult synchronize_context(CUcontext handle) {
  Ref<Context> context;
  TRY(given_or_current(handle, context));
  TRY(refuse_if_any_capture(*context));
  return synchronize(*context, unfinished_work(context.get()));
}

}  // namespace

CUresult check_usable(const Context& context) {
  return context.active ? context.error : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

CUresult current_context(Ref<Context>& context) {
  TRY(given_or_current(nullptr, context));
  return context->error;
}

}  // namespace sim

API cuDevicePrimaryCtxRetain(CUcontext* handle, CUdevice device) {
  ENTER();
  REQUIRE(handle);
  TRY(check_device(device));
  Ref<Context> context = primary_context(device);
  if (!context->active) activate(context);
  ++context->retained;
  *handle = context->handle;
  return CUDA_SUCCESS;
}

API cuDevicePrimaryCtxRelease_v2(CUdevice device) {
  ENTER();
  TRY(check_device(device));
  Ref<Context> context = primary_context(device);
  if (context->retained == 0) return CUDA_ERROR_INVALID_CONTEXT;
  return --context->retained ? CUDA_SUCCESS : deactivate(*context);
}

API cuDevicePrimaryCtxReset_v2(CUdevice device) {
  ENTER();
  TRY(check_device(device));
  return deactivate(*primary_context(device));
}

API cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  ENTER();
  REQUIRE(flags && active);
  TRY(check_device(device));
  *flags = 0;
  *active = primary_context(device)->active;
  return CUDA_SUCCESS;
}

API cuCtxCreate_v2(CUcontext* handle, unsigned, CUdevice device) {
  ENTER();
  return create_context(handle, device);
}

API cuCtxCreate_v4(CUcontext* handle, CUctxCreateParams_st*, unsigned, CUdevice device) {
  ENTER();
  return create_context(handle, device);
}

API cuCtxDestroy_v2(CUcontext handle) {
  ENTER();
  Ref<Context> context;
  TRY(contexts.find(handle, context));
  if (context.get() == primaries[context->device]) return CUDA_ERROR_INVALID_CONTEXT;
  TRY(deactivate(*context));
  contexts.live.erase(handle);
  auto& stack = this_thread().contexts;
  if (!stack.empty() && stack.back() == context) stack.pop_back();
  return CUDA_SUCCESS;
}

API cuCtxGetCurrent(CUcontext* handle) {
  ENTER();
  REQUIRE(handle);
  auto& stack = this_thread().contexts;
  *handle = stack.empty() ? nullptr : stack.back()->handle;
  return CUDA_SUCCESS;
}

API cuCtxSetCurrent(CUcontext handle) {
  ENTER();
  Ref<Context> context;
  if (handle) TRY(contexts.find(handle, context));
  auto& stack = this_thread().contexts;
  if (!stack.empty()) stack.pop_back();
  if (context) stack.push_back(context);
  return CUDA_SUCCESS;
}

API cuCtxPushCurrent_v2(CUcontext handle) {
  ENTER();
  Ref<Context> context;
  TRY(contexts.find(handle, context));
  this_thread().contexts.push_back(context);
  return CUDA_SUCCESS;
}

API cuCtxPopCurrent_v2(CUcontext* handle) {
  ENTER();
  auto& stack = this_thread().contexts;
  if (stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (handle) *handle = stack.back()->handle;
  stack.pop_back();
  return CUDA_SUCCESS;
}

API cuCtxGetDevice(CUdevice* device) {
  ENTER();
  return get_device(device, nullptr);
}

API cuCtxGetDevice_v2(CUdevice* device, CUcontext handle) {
  ENTER();
  return get_device(device, handle);
}

API cuCtxGetId(CUcontext handle, unsigned long long* id) {
  ENTER();
  REQUIRE(id);
  Ref<Context> context;
  TRY(given_or_current(handle, context));
  *id = context->id;
  return CUDA_SUCCESS;
}

API cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  ENTER();
  Ref<Context> context;
  TRY(current_context(context));
  if (least) *least = 0;
  if (greatest) *greatest = kGreatestPriority;
  return CUDA_SUCCESS;
}

API cuCtxSynchronize() {
  ENTER();
  return synchronize_context(nullptr);
}

API cuCtxSynchronize_v2(CUcontext handle) {
  ENTER();
  return synchronize_context(handle);
}

API cuCtxEnablePeerAccess(CUcontext handle, unsigned flags) {
  ENTER();
  REQUIRE(flags == 0);
  Ref<Context> context, peer;
  TRY(current_context(context));
  TRY(contexts.find(handle, peer, CUDA_ERROR_INVALID_CONTEXT));
  if (!can_access_peer(context->device, peer->device)) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  if (context->peers >> peer->device & 1) return CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
  context->peers |= 1u << peer->device;
  return CUDA_SUCCESS;
}

API cuCtxDisablePeerAccess(CUcontext handle) {
  ENTER();
  Ref<Context> context, peer;
  TRY(current_context(context));
  TRY(contexts.find(handle, peer, CUDA_ERROR_INVALID_CONTEXT));
  if (!(context->peers >> peer->device & 1)) return CUDA_ERROR_PEER_ACCESS_NOT_ENABLED;
  context->peers &= ~(1u << peer->device);
  return CUDA_SUCCESS;
}
