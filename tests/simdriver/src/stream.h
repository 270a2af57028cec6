// Streams, events, and the queues that order their work.
#pragma once

#include <list>

#include "device.h"

namespace sim {

constexpr int kGreatestPriority = -5;

struct Capture;

// A point in a stream: it has passed once the first `count` pieces of work are done.
struct Mark {
  Ref<Stream> stream;
  uint64_t count;
  bool passed() const;
};
using Marks = std::vector<Mark>;

struct Work {
  enum Kind {
    kNote,      // bookkeeping: done as soon as it is reached, within the submitting call if possible
    kDevice,    // done in the background
    kCallback,  // done on the callback thread, without the lock
  };
  Kind kind = kNote;
  std::function<void(CUresult)> run = {};  // given the context's sticky error; kDevice is skipped after one
  Marks after = {};
  std::function<bool()> until = {};  // polled; holds the stream while false
};

// The nodes that the next piece of captured work will depend on.
using Frontier = std::vector<size_t>;

struct Stream {
  Ref<Context> context;
  uint64_t id = 0;
  unsigned flags = 0;
  int priority = 0;

  std::list<Work> queue;
  uint64_t submitted = 0;
  uint64_t completed = 0;
  bool in_callback = false;

  Ref<Capture> capture;
  Frontier frontier;

  bool is_blocking() const { return !(flags & CU_STREAM_NON_BLOCKING); }
  bool is_legacy() const { return context->legacy.get() == this; }
};

struct Event {
  Ref<Context> context;
  Marks marks;
  Ref<Capture> capture;  // set if it was last recorded in a capture
  Frontier frontier;
};

extern Table<CUstream, Stream>& streams;
extern Table<CUevent, Event>& events;
extern Signal progress;  // some work finished, or exit began

Ref<Stream> new_stream(const Ref<Context>& context, unsigned flags);
// find_stream only looks. use_stream also applies what using the stream does to captures.
CUresult find_stream(CUstream handle, Ref<Stream>& stream);
CUresult use_stream(CUstream handle, Ref<Stream>& stream);

Mark submit(const Ref<Stream>& stream, Work work);
bool passed(const Marks& marks);
Marks unfinished_work(const Context* context);  // of every context if null
Marks unfinished_work(const Ref<Stream>& stream);
CUresult wait_for(const Marks& marks);
// Waits as the calls named Synchronize do: pools then release what they hold above their thresholds.
CUresult synchronize(const Context& context, const Marks& marks);

// Runs `destructor` on a driver thread, without the lock.
void destroy_later(std::function<void()> destructor);
// Waits until nothing more can run without the program's help. False if that takes too long.
bool settle(int seconds);

}  // namespace sim
