// Graphs, their executables and launches, and the user objects that they keep alive.
#include <atomic>
#include <set>

#include "capture.h"
#include "memory.h"

using namespace sim;

namespace sim {

Table<CUgraph, Graph>& graphs = *new Table<CUgraph, Graph>{"graph"};
Table<CUgraphExec, Executable>& executables = *new Table<CUgraphExec, Executable>{"graph executable"};

namespace {

struct UserObject {
  CUhostFn destroy;
  void* data;
  size_t references;
  size_t held_by_graphs = 0;
};

auto& user_objects = *new Table<CUuserObject, UserObject>{"user object"};
std::atomic<size_t> undestroyed_objects{0};

CUresult find_with_own_references(CUuserObject handle, unsigned count, Ref<UserObject>& object) {
  TRY(user_objects.find(handle, object));
  if (count > object->references - object->held_by_graphs) {
    die("user object %p was given up more often than it was retained", (void*)handle);
  }
  return CUDA_SUCCESS;
}

void drop_references(CUuserObject handle, UserObject& object, unsigned count) {
  object.references -= count;
  if (object.references) return;
  destroy_later([destroy = object.destroy, data = object.data] {
    destroy(data);
    --undestroyed_objects;
  });
  user_objects.live.erase(handle);
}

// Of the nodes that may run, the one captured last goes first, so a missing edge gives wrong data.
std::vector<const Node*> hostile_order(const std::vector<Node>& nodes) {
  std::vector<size_t> waiting_for(nodes.size());
  std::vector<Frontier> followers(nodes.size());
  std::set<size_t> ready;
  for (size_t node = 0; node < nodes.size(); ++node) {
    waiting_for[node] = nodes[node].after.size();
    for (size_t earlier : nodes[node].after) followers[earlier].push_back(node);
    if (!waiting_for[node]) ready.insert(node);
  }
  std::vector<const Node*> order;
  while (!ready.empty()) {
    size_t node = *ready.rbegin();
    ready.erase(node);
    order.push_back(&nodes[node]);
    for (size_t follower : followers[node]) {
      if (--waiting_for[follower] == 0) ready.insert(follower);
    }
  }
  return order;
}

CUresult instantiate(CUgraphExec* handle, CUgraph graph_handle, unsigned long long flags) {
  Ref<Context> context;
  Ref<Graph> graph;
  TRY(current_context(context));
  TRY(graphs.find(graph_handle, graph));
  REQUIRE(handle);
  if (graph->being_captured) return CUDA_ERROR_ILLEGAL_STATE;
  bool frees_on_launch = flags & CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
  *handle = executables.add(std::make_shared<Executable>(Executable{*graph, frees_on_launch, {}}));
  return CUDA_SUCCESS;
}

CUresult find_launch(CUgraphExec handle, CUstream stream_handle, Ref<Executable>& executable,
                     Ref<Stream>& stream) {
  TRY(executables.find(handle, executable));
  TRY(use_stream(stream_handle, stream));
  return stream->capture ? stream->capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) : CUDA_SUCCESS;
}

}  // namespace

size_t live_user_objects() { return undestroyed_objects; }

}  // namespace sim

API cuGraphInstantiateWithFlags(CUgraphExec* handle, CUgraph graph, unsigned long long flags) {
  ENTER();
  return instantiate(handle, graph, flags);
}

API cuGraphUpload(CUgraphExec handle, CUstream stream_handle) {
  ENTER();
  Ref<Executable> executable;
  Ref<Stream> stream;
  return find_launch(handle, stream_handle, executable, stream);
}

API cuGraphLaunch(CUgraphExec handle, CUstream stream_handle) {
  ENTER();
  Ref<Executable> executable;
  Ref<Stream> stream;
  TRY(find_launch(handle, stream_handle, executable, stream));
  const Graph& graph = executable->graph;
  for (const auto& allocation : graph.allocations) {
    REQUIRE(!allocation->outstanding || executable->frees_on_launch);
  }
  for (const auto& allocation : graph.allocations) {
    if (!allocation->freed_in_graph) allocation->outstanding = allocation;
  }
  submit(stream, {Work::kNote, {}, executable->last_launch});
  for (const Node* node : hostile_order(graph.nodes)) {
    Work work;
    if (node->recipe(work))
      die("a graph was launched after memory that it uses was freed or put out of reach");
    submit(stream, std::move(work));
  }
  executable->last_launch = {submit(stream, {Work::kNote, [executable](CUresult) {}})};
  return CUDA_SUCCESS;
}

API cuGraphDestroy(CUgraph handle) {
  ENTER();
  Ref<Graph> graph;
  TRY(graphs.find(handle, graph));
  if (graph->being_captured) return CUDA_ERROR_ILLEGAL_STATE;
  graphs.live.erase(handle);
  return CUDA_SUCCESS;
}

API cuGraphExecDestroy(CUgraphExec handle) {
  ENTER();
  Ref<Executable> executable;
  TRY(executables.find(handle, executable));
  executables.live.erase(handle);
  return CUDA_SUCCESS;
}

API cuUserObjectCreate(CUuserObject* handle, void* data, CUhostFn destroy, unsigned count, unsigned flags) {
  ENTER();
  REQUIRE(handle && destroy && count > 0 && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  *handle = user_objects.add(std::make_shared<UserObject>(UserObject{destroy, data, count}));
  ++undestroyed_objects;
  return CUDA_SUCCESS;
}

API cuUserObjectRetain(CUuserObject handle, unsigned count) {
  ENTER();
  Ref<UserObject> object;
  TRY(user_objects.find(handle, object));
  REQUIRE(count > 0);
  object->references += count;
  return CUDA_SUCCESS;
}

API cuUserObjectRelease(CUuserObject handle, unsigned count) {
  ENTER();
  REQUIRE(count > 0);
  Ref<UserObject> object;
  TRY(find_with_own_references(handle, count, object));
  drop_references(handle, *object, count);
  return CUDA_SUCCESS;
}

API cuGraphRetainUserObject(CUgraph graph_handle, CUuserObject handle, unsigned count, unsigned flags) {
  ENTER();
  REQUIRE(count > 0 && flags <= CU_GRAPH_USER_OBJECT_MOVE);
  Ref<Graph> graph;
  Ref<UserObject> object;
  TRY(graphs.find(graph_handle, graph));
  TRY(find_with_own_references(handle, flags ? count : 0, object));
  if (!flags) object->references += count;
  object->held_by_graphs += count;
  graph->user_objects.emplace_back(nullptr, [=](void*) {
    object->held_by_graphs -= count;
    drop_references(handle, *object, count);
  });
  return CUDA_SUCCESS;
}
