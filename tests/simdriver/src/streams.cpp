// Stream handles, and the calls that ask about a stream, wait for it or call back from it.
#include "capture.h"

using namespace sim;

struct CUgreenCtx_st;

namespace sim {

Table<CUstream, Stream>& streams = *new Table<CUstream, Stream>{"stream"};

namespace {

auto& destroyed_handles = *new std::vector<CUstream>;

bool is_default(CUstream handle) {
  return !handle || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD;
}

CUresult create_stream(CUstream* handle, unsigned flags, int priority) {
  Ref<Context> context;
  TRY(current_context(context));
  REQUIRE(handle && flags <= CU_STREAM_NON_BLOCKING);
  Ref<Stream> stream = new_stream(context, flags);
  stream->priority = std::clamp(priority, kGreatestPriority, 0);
  if (destroyed_handles.empty()) {
    *handle = streams.add(stream);
  } else {
    *handle = destroyed_handles.back();
    destroyed_handles.pop_back();
    streams.live[*handle] = stream;
  }
  return CUDA_SUCCESS;
}

CUresult get_context(CUstream handle, CUcontext* context) {
  REQUIRE(context);
  Ref<Stream> stream;
  TRY(find_stream(handle, stream));
  *context = stream->context->handle;
  return CUDA_SUCCESS;
}

CUresult use_uncaptured(CUstream handle, Ref<Stream>& stream) {
  TRY(use_stream(handle, stream));
  return stream->capture ? stream->capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) : CUDA_SUCCESS;
}

CUresult launch_host_function(CUstream handle, CUhostFn function, void* data) {
  REQUIRE(function);
  Ref<Stream> stream;
  TRY(use_stream(handle, stream));
  return issue(stream, [=](Work& work) {
    work = {Work::kCallback, [=](CUresult error) {
              if (!error) function(data);
            }};
    return CUDA_SUCCESS;
  });
}

}  // namespace

Ref<Stream> new_stream(const Ref<Context>& context, unsigned flags) {
  auto stream = std::make_shared<Stream>();
  stream->context = context;
  stream->id = next_id();
  stream->flags = flags;
  return stream;
}

CUresult find_stream(CUstream handle, Ref<Stream>& stream) {
  if (!is_default(handle)) {
    TRY(streams.find(handle, stream));
    return check_usable(*stream->context);
  }
  Ref<Context> context;
  TRY(current_context(context));
  if (handle == CU_STREAM_PER_THREAD) {
    Ref<Stream>& own = this_thread().default_streams[context->id];
    if (!own) own = new_stream(context, CU_STREAM_DEFAULT);
    stream = own;
  } else {
    stream = context->legacy;
  }
  return CUDA_SUCCESS;
}

CUresult use_stream(CUstream handle, Ref<Stream>& stream) {
  TRY(find_stream(handle, stream));
  if (stream->capture && stream->capture->invalidated) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  return stream->is_legacy() ? refuse_if_blocking_capture(*stream->context) : CUDA_SUCCESS;
}

}  // namespace sim

API cuStreamCreate(CUstream* handle, unsigned flags) {
  ENTER();
  return create_stream(handle, flags, 0);
}

API cuStreamCreateWithPriority(CUstream* handle, unsigned flags, int priority) {
  ENTER();
  return create_stream(handle, flags, priority);
}

API cuStreamDestroy_v2(CUstream handle) {
  ENTER();
  if (is_default(handle)) return CUDA_ERROR_INVALID_HANDLE;
  Ref<Stream> stream;
  TRY(find_stream(handle, stream));
  abandon_capture(stream);
  streams.live.erase(handle);
  destroyed_handles.push_back(handle);
  return CUDA_SUCCESS;
}

API cuStreamGetId(CUstream handle, unsigned long long* id) {
  ENTER();
  REQUIRE(id);
  Ref<Stream> stream;
  TRY(use_uncaptured(handle, stream));
  *id = stream->id;
  return CUDA_SUCCESS;
}

API cuStreamGetDevice(CUstream handle, CUdevice* device) {
  ENTER();
  REQUIRE(device);
  Ref<Stream> stream;
  TRY(use_uncaptured(handle, stream));
  *device = stream->context->device;
  return CUDA_SUCCESS;
}

API cuStreamGetCtx(CUstream handle, CUcontext* context) {
  ENTER();
  return get_context(handle, context);
}

API cuStreamGetCtx_v2(CUstream handle, CUcontext* context, CUgreenCtx_st** green) {
  ENTER();
  if (green) *green = nullptr;
  return get_context(handle, context);
}

API cuStreamGetFlags(CUstream handle, unsigned* flags) {
  ENTER();
  REQUIRE(flags);
  Ref<Stream> stream;
  TRY(use_uncaptured(handle, stream));
  *flags = stream->flags;
  return CUDA_SUCCESS;
}

API cuStreamGetPriority(CUstream handle, int* priority) {
  ENTER();
  REQUIRE(priority);
  Ref<Stream> stream;
  TRY(find_stream(handle, stream));
  *priority = stream->priority;
  return CUDA_SUCCESS;
}

API cuStreamQuery(CUstream handle) {
  ENTER();
  Ref<Stream> stream;
  TRY(use_uncaptured(handle, stream));
  TRY(refuse_if_unsafe());
  return passed(unfinished_work(stream)) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

API cuStreamSynchronize(CUstream handle) {
  ENTER();
  Ref<Stream> stream;
  TRY(use_uncaptured(handle, stream));
  TRY(refuse_if_unsafe());
  return synchronize(*stream->context, unfinished_work(stream));
}

API cuStreamAddCallback(CUstream handle, CUstreamCallback callback, void* data, unsigned flags) {
  ENTER();
  REQUIRE(callback && flags == 0);
  Ref<Stream> stream;
  TRY(use_uncaptured(handle, stream));
  submit(stream, {Work::kCallback, [=](CUresult error) { callback(handle, error, data); }});
  return CUDA_SUCCESS;
}

API cuLaunchHostFunc(CUstream handle, CUhostFn function, void* data) {
  ENTER();
  return launch_host_function(handle, function, data);
}

API cuLaunchHostFunc_v2(CUstream handle, CUhostFn function, void* data, unsigned) {
  ENTER();
  return launch_host_function(handle, function, data);
}
