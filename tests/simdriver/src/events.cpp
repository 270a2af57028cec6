// Events: recording them, asking about them, and making streams wait for them.
#include "capture.h"

using namespace sim;

namespace sim {

Table<CUevent, Event>& events = *new Table<CUevent, Event>{"event"};

namespace {

CUresult find_event(CUevent handle, Ref<Event>& event) {
  TRY(events.find(handle, event, CUDA_ERROR_INVALID_HANDLE));
  return check_usable(*event->context);
}

// A captured event stands for nodes of a graph, not for work that the host could wait for.
CUresult find_uncaptured(CUevent handle, Ref<Event>& event) {
  TRY(find_event(handle, event));
  if (!event->capture) return refuse_if_unsafe();
  REQUIRE(!event->capture->ended());
  return event->capture->invalidate(CUDA_ERROR_CAPTURED_EVENT);
}

CUresult record(CUevent handle, CUstream stream_handle) {
  Ref<Event> event;
  Ref<Stream> stream;
  TRY(find_event(handle, event));
  TRY(use_stream(stream_handle, stream));
  if (event->context != stream->context) return CUDA_ERROR_INVALID_HANDLE;
  event->capture = stream->capture;
  event->frontier = stream->frontier;
  event->marks = stream->capture ? Marks{} : Marks{submit(stream, {})};
  return CUDA_SUCCESS;
}

}  // namespace
}  // namespace sim

API cuEventCreate(CUevent* handle, unsigned flags) {
  ENTER();
  auto event = std::make_shared<Event>();
  TRY(current_context(event->context));
  REQUIRE(handle && flags <= (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS));
  *handle = events.add(event);
  return CUDA_SUCCESS;
}

API cuEventDestroy_v2(CUevent handle) {
  ENTER();
  Ref<Event> event;
  TRY(find_event(handle, event));
  events.live.erase(handle);
  return CUDA_SUCCESS;
}

API cuEventRecord(CUevent handle, CUstream stream) {
  ENTER();
  return record(handle, stream);
}

API cuEventRecordWithFlags(CUevent handle, CUstream stream, unsigned flags) {
  ENTER();
  if (flags) die("external events are not simulated");
  return record(handle, stream);
}

API cuCtxRecordEvent(CUcontext context_handle, CUevent handle) {
  ENTER();
  Ref<Context> context;
  Ref<Event> event;
  TRY(contexts.find(context_handle, context, CUDA_ERROR_INVALID_CONTEXT));
  TRY(find_event(handle, event));
  if (event->context != context) return CUDA_ERROR_INVALID_HANDLE;
  TRY(refuse_if_any_capture(*context));
  event->capture.reset();
  event->marks = unfinished_work(context.get());
  return CUDA_SUCCESS;
}

API cuEventQuery(CUevent handle) {
  ENTER();
  Ref<Event> event;
  TRY(find_uncaptured(handle, event));
  return passed(event->marks) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

API cuEventSynchronize(CUevent handle) {
  ENTER();
  Ref<Event> event;
  TRY(find_uncaptured(handle, event));
  return synchronize(*event->context, Marks(event->marks));  // a copy: it may be recorded again meanwhile
}

API cuStreamWaitEvent(CUstream stream_handle, CUevent handle, unsigned flags) {
  ENTER();
  if (flags) die("external events are not simulated");
  Ref<Stream> stream;
  Ref<Event> event;
  TRY(use_stream(stream_handle, stream));
  TRY(find_event(handle, event));
  if (event->capture) return join_capture(stream, *event);
  if (event->marks.empty()) return CUDA_SUCCESS;
  if (stream->capture) return stream->capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
  submit(stream, {Work::kNote, {}, event->marks});
  return CUDA_SUCCESS;
}
