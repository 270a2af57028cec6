// Beginning, joining and ending captures, and what they forbid meanwhile.
#include "capture.h"

using namespace sim;

struct CUgraphEdgeData_st;

namespace sim {

std::vector<Ref<Capture>>& captures = *new std::vector<Ref<Capture>>;

namespace {

bool has_member(const Capture& capture, const Context& context, bool only_blocking) {
  return std::any_of(capture.members.begin(), capture.members.end(), [&](const Ref<Stream>& member) {
    return member->context.get() == &context && (member->is_blocking() || !only_blocking);
  });
}

template <class Predicate>
CUresult invalidate_where(CUresult reason, Predicate conflicts) {
  CUresult status = CUDA_SUCCESS;
  for (const auto& capture : captures) {
    if (conflicts(*capture)) status = capture->invalidate(reason);
  }
  return status;
}

bool leads_to_every_node(const Frontier& frontier, const Graph& graph) {
  std::vector<char> reached(graph.nodes.size());
  for (size_t node : frontier) reached[node] = true;
  for (size_t node = reached.size(); node-- > 0;) {
    if (!reached[node]) return false;
    for (size_t earlier : graph.nodes[node].after) reached[earlier] = true;
  }
  return true;
}

void end_capture(Ref<Capture> capture) {
  for (const auto& member : capture->members) {
    member->capture.reset();
    member->frontier.clear();
  }
  capture->members.clear();
  captures.erase(std::find(captures.begin(), captures.end(), capture));
  graphs.live[capture->graph]->being_captured = false;
  if (capture->invalidated) graphs.live.erase(capture->graph);
}

CUresult capture_info(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph) {
  REQUIRE(status);
  Ref<Stream> stream;
  TRY(find_stream(handle, stream));
  for (const auto& capture : captures) {
    if (stream->is_legacy() && has_member(*capture, *stream->context, true)) {
      return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    }
  }
  if (!stream->capture) {
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
  } else if (stream->capture->invalidated) {
    *status = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
  } else {
    *status = CU_STREAM_CAPTURE_STATUS_ACTIVE;
    if (id) *id = stream->capture->id;
    if (graph) *graph = stream->capture->graph;
  }
  return CUDA_SUCCESS;
}

// Nodes have no handles here, so a stream's dependencies are reported as none.
template <class... Arrays>
void report_no_nodes(size_t* count, Arrays**... arrays) {
  if (count) *count = 0;
  ((arrays ? void(*arrays = nullptr) : void()), ...);
}

}  // namespace

CUresult issue(const Ref<Stream>& stream, Recipe recipe) {
  Work work;
  TRY(recipe(work));
  if (stream->capture) {
    auto& nodes = graphs.live[stream->capture->graph]->nodes;
    nodes.push_back({std::move(recipe), stream->frontier});
    stream->frontier = {nodes.size() - 1};
  } else {
    submit(stream, std::move(work));
  }
  return CUDA_SUCCESS;
}

CUresult join_capture(const Ref<Stream>& stream, const Event& event) {
  Capture& capture = *event.capture;
  REQUIRE(!capture.ended());
  if (capture.invalidated) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  if (stream->is_legacy()) return capture.invalidate(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  if (!stream->capture) {
    stream->capture = event.capture;
    capture.members.push_back(stream);
  } else if (stream->capture != event.capture) {
    return stream->capture->invalidate(capture.invalidate(CUDA_ERROR_STREAM_CAPTURE_MERGE));
  }
  Frontier& frontier = stream->frontier;
  for (size_t node : event.frontier) {
    if (!std::count(frontier.begin(), frontier.end(), node)) frontier.push_back(node);
  }
  return CUDA_SUCCESS;
}

void abandon_capture(const Ref<Stream>& stream) {
  if (!stream->capture || stream->capture->members.front() != stream) return;
  stream->capture->invalidated = true;
  end_capture(stream->capture);
}

CUresult refuse_if_unsafe() {
  const Thread& thread = this_thread();
  if (thread.capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_SUCCESS;
  return invalidate_where(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [&](const Capture& capture) {
    if (capture.thread == thread.id) return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread.capture_mode == capture.mode;
  });
}

CUresult refuse_if_blocking_capture(const Context& context) {
  return invalidate_where(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                          [&](const Capture& capture) { return has_member(capture, context, true); });
}

CUresult refuse_if_any_capture(const Context& context) {
  return invalidate_where(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                          [&](const Capture& capture) { return has_member(capture, context, false); });
}

}  // namespace sim

API cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  ENTER();
  REQUIRE(mode && unsigned(*mode) <= CU_STREAM_CAPTURE_MODE_RELAXED);
  std::swap(*mode, this_thread().capture_mode);
  return CUDA_SUCCESS;
}

API cuStreamBeginCapture_v2(CUstream handle, CUstreamCaptureMode mode) {
  ENTER();
  REQUIRE(unsigned(mode) <= CU_STREAM_CAPTURE_MODE_RELAXED);
  Ref<Stream> stream;
  TRY(find_stream(handle, stream));
  if (stream->is_legacy()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (stream->capture) return CUDA_ERROR_ILLEGAL_STATE;
  auto graph = std::make_shared<Graph>();
  graph->being_captured = true;
  stream->capture =
      std::make_shared<Capture>(Capture{next_id(), this_thread().id, mode, graphs.add(graph), {stream}});
  captures.push_back(stream->capture);
  return CUDA_SUCCESS;
}

API cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  ENTER();
  REQUIRE(graph);
  Ref<Stream> stream;
  TRY(find_stream(handle, stream));
  *graph = nullptr;
  Ref<Capture> capture = stream->capture;
  if (!capture) return CUDA_ERROR_ILLEGAL_STATE;
  if (capture->members.front() != stream) return capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);

  CUresult status = CUDA_SUCCESS;
  if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED && capture->thread != this_thread().id) {
    status = capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
  } else if (capture->invalidated) {
    status = CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  } else if (!leads_to_every_node(stream->frontier, *graphs.live[capture->graph])) {
    status = capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
  } else {
    *graph = capture->graph;
  }
  end_capture(capture);
  return status;
}

API cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  ENTER();
  return capture_info(handle, status, nullptr, nullptr);
}

API cuStreamGetCaptureInfo_v2(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
                              const CUgraphNode** nodes, size_t* count) {
  ENTER();
  report_no_nodes(count, nodes);
  return capture_info(handle, status, id, graph);
}

API cuStreamGetCaptureInfo_v3(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
                              const CUgraphNode** nodes, const CUgraphEdgeData_st** edges, size_t* count) {
  ENTER();
  report_no_nodes(count, nodes, edges);
  return capture_info(handle, status, id, graph);
}
