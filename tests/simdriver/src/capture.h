// Stream capture, and the graphs that it makes.
#pragma once

#include "stream.h"

namespace sim {

struct GraphAllocation;

// Makes a piece of work from addresses as they are now: at once on an ordinary stream, at each launch in a
// graph.
using Recipe = std::function<CUresult(Work&)>;

struct Node {
  Recipe recipe;
  Frontier after;
};

// An executable is a copy of its graph, and a launch holds the executable, so all three keep what it owns.
struct Graph {
  std::vector<Node> nodes;
  std::vector<Ref<void>> user_objects;
  std::vector<Ref<GraphAllocation>> allocations;
  bool being_captured = false;
};

struct Executable {
  Graph graph;
  bool frees_on_launch = false;
  Marks last_launch;
};

struct Capture {
  uint64_t id = 0;
  uint64_t thread = 0;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  CUgraph graph = nullptr;
  std::vector<Ref<Stream>> members;  // the first is where it began
  bool invalidated = false;

  bool ended() const { return members.empty(); }
  CUresult invalidate(CUresult reason) {
    invalidated = true;
    return reason;
  }
};

extern Table<CUgraph, Graph>& graphs;
extern Table<CUgraphExec, Executable>& executables;
extern std::vector<Ref<Capture>>& captures;  // those in progress
size_t live_user_objects();

// Submits the work, or adds it to the graph if the stream is capturing.
CUresult issue(const Ref<Stream>& stream, Recipe recipe);
CUresult join_capture(const Ref<Stream>& stream, const Event& event);
void abandon_capture(const Ref<Stream>& stream);

// Each of these invalidates the captures that stand in the way.
CUresult refuse_if_unsafe();  // for the calls that capture modes forbid
CUresult refuse_if_blocking_capture(const Context& context);
CUresult refuse_if_any_capture(const Context& context);

}  // namespace sim
