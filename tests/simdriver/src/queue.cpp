// Runs the streams' queues. One background thread does every device's work, holding the lock, so memory
// cannot go away under it. Callbacks and user objects' destructors each have a thread of their own.
#include <ctime>

#include "pool.h"

namespace sim {

Signal progress;

namespace {

constexpr long kPollMicroseconds = 500;

// Runs the program's functions one at a time.
class CallbackThread {
 public:
  void post(std::function<void()> unlocked, std::function<void()> then) {
    jobs_.emplace_back(std::move(unlocked), std::move(then));
    if (!started_) start_thread(serve, this);
    started_ = true;
    posted_.notify();
  }

  bool idle() const { return jobs_.empty(); }

 private:
  static void* serve(void* argument) {
    auto& self = *static_cast<CallbackThread*>(argument);
    this_thread().runs_callbacks = true;
    Lock lock;
    while (true) {
      while (self.jobs_.empty() || exiting) self.posted_.wait();
      auto& job = self.jobs_.front();
      {
        Unlock unlock;
        job.first();
      }
      job.second();
      self.jobs_.pop_front();
      progress.notify();
    }
  }

  std::list<std::pair<std::function<void()>, std::function<void()>>> jobs_;
  Signal posted_;
  bool started_ = false;
};

auto& callback_thread = *new CallbackThread;
auto& destructor_thread = *new CallbackThread;
auto& busy = *new std::vector<Ref<Stream>>;  // exactly the streams whose queue is not empty
Signal work_arrived;
bool polling = false;

void advance();

void finish_front(Stream& stream) {
  stream.queue.pop_front();
  ++stream.completed;
}

void start_callback(const Ref<Stream>& stream) {
  stream->in_callback = true;
  Work* work = &stream->queue.front();
  callback_thread.post([work, error = stream->context->error] { work->run(error); },
                       [stream] {
                         stream->in_callback = false;
                         finish_front(*stream);
                         advance();
                         work_arrived.notify();
                       });
}

// Does the first piece of work if nothing holds it back.
bool step(const Ref<Stream>& stream) {
  if (stream->queue.empty() || stream->in_callback) return false;
  Work& work = stream->queue.front();
  CUresult error = stream->context->error;
  if (!passed(work.after)) return false;
  if (work.until && !error && !work.until()) {
    polling = true;
    return false;
  }
  if (work.kind == Work::kCallback) {
    start_callback(stream);
    return false;
  }
  if (work.run && (work.kind == Work::kNote || !error)) work.run(error);
  finish_front(*stream);
  return true;
}

void advance() {
  bool was_polling = polling;
  for (bool moved = !exiting; moved;) {
    moved = polling = false;
    for (const auto& stream : busy) {
      while (step(stream)) moved = true;
    }
    auto idle = [](const Ref<Stream>& stream) { return stream->queue.empty(); };
    busy.erase(std::remove_if(busy.begin(), busy.end(), idle), busy.end());
    if (moved) progress.notify();
  }
  if (polling && !was_polling) work_arrived.notify();
}

void* run_devices(void*) {
  Lock lock;
  while (true) {
    advance();
    if (polling && !exiting) {
      work_arrived.wait_for(kPollMicroseconds);
    } else {
      work_arrived.wait();
    }
  }
}

// The legacy stream waits for the blocking streams of its context, and they wait for it.
void add_implicit_order(const Stream& stream, Marks& marks) {
  if (stream.is_legacy()) {
    for (const auto& other : busy) {
      if (other->context == stream.context && other->is_blocking() && other.get() != &stream) {
        marks.push_back({other, other->submitted});
      }
    }
  } else if (const auto& legacy = stream.context->legacy; stream.is_blocking() && !legacy->queue.empty()) {
    marks.push_back({legacy, legacy->submitted});
  }
}

}  // namespace

bool Mark::passed() const { return stream->completed >= count; }

bool passed(const Marks& marks) {
  return std::all_of(marks.begin(), marks.end(), [](const Mark& mark) { return mark.passed(); });
}

Mark submit(const Ref<Stream>& stream, Work work) {
  add_implicit_order(*stream, work.after);
  Mark mark{stream, ++stream->submitted};
  bool was_idle = stream->queue.empty();
  bool is_note = work.kind == Work::kNote;
  stream->queue.push_back(std::move(work));
  if (!was_idle || (is_note && step(stream))) return mark;

  static bool started = false;
  if (!started) start_thread(run_devices, nullptr);
  started = true;
  busy.push_back(stream);
  work_arrived.notify();
  return mark;
}

Marks unfinished_work(const Context* context) {
  Marks marks;
  for (const auto& stream : busy) {
    if (!context || stream->context.get() == context) marks.push_back({stream, stream->submitted});
  }
  return marks;
}

Marks unfinished_work(const Ref<Stream>& stream) {
  Marks marks{{stream, stream->submitted}};
  if (stream->is_legacy()) add_implicit_order(*stream, marks);
  return marks;
}

CUresult wait_for(const Marks& marks) {
  if (!passed(marks)) advance();  // quicker than handing over to the background thread and back
  while (!passed(marks) && !exiting) progress.wait();
  return exiting ? CUDA_ERROR_DEINITIALIZED : CUDA_SUCCESS;
}

CUresult synchronize(const Context& context, const Marks& marks) {
  TRY(wait_for(marks));
  trim_pools_to_thresholds();
  return context.error;
}

void destroy_later(std::function<void()> destructor) {
  destructor_thread.post(std::move(destructor), [] {});
}

bool settle(int seconds) {
  time_t deadline = time(nullptr) + seconds;
  advance();
  while (!callback_thread.idle() || !destructor_thread.idle()) {
    if (time(nullptr) > deadline) return false;
    progress.wait_for(100000);
  }
  return true;
}

}  // namespace sim
