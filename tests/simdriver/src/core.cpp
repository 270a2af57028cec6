// Entering the driver: the lock, per-thread state, and the rules about fork, exit and callbacks.
#include "core.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <ctime>

#include "stream.h"

namespace sim {

bool initialized = false;
bool exiting = false;

namespace {

pthread_mutex_t the_lock = PTHREAD_MUTEX_INITIALIZER;
bool forked = false;

void forget_thread(void* state) {
  if (forked) return;
  Lock lock;
  delete static_cast<Thread*>(state);
}

// A key rather than thread_local, because other libraries' thread destructors may still call the driver.
const pthread_key_t thread_key = [] {
  pthread_key_t key;
  pthread_key_create(&key, forget_thread);
  return key;
}();

void begin_exit() {
  if (forked) return;
  Lock lock;
  exiting = true;
  progress.notify();
}

// exit() destroys its thread's thread_local objects before it runs any handler, however late registered.
struct ExitWatch {
  ~ExitWatch() { begin_exit(); }
};

std::string_view plain_name(std::string_view symbol) { return symbol.substr(0, symbol.find('_')); }

}  // namespace

void die(const char* format, ...) {
  char message[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  fprintf(stderr, "simulated driver: %s\n", message);
  abort();
}

Lock::Lock() { pthread_mutex_lock(&the_lock); }
Lock::~Lock() { pthread_mutex_unlock(&the_lock); }
Unlock::Unlock() { pthread_mutex_unlock(&the_lock); }
Unlock::~Unlock() { pthread_mutex_lock(&the_lock); }

void Signal::wait() { pthread_cond_wait(&condition_, &the_lock); }

void Signal::wait_for(long microseconds) {
  timespec deadline;
  clock_gettime(CLOCK_REALTIME, &deadline);
  long nanoseconds = deadline.tv_nsec + microseconds * 1000;
  deadline.tv_sec += nanoseconds / 1000000000;
  deadline.tv_nsec = nanoseconds % 1000000000;
  pthread_cond_timedwait(&condition_, &the_lock, &deadline);
}

uint64_t next_id() {
  static std::atomic<uint64_t> last{0};
  return last.fetch_add(1, std::memory_order_relaxed) + 1;
}

Thread& this_thread() {
  auto* thread = static_cast<Thread*>(pthread_getspecific(thread_key));
  if (!thread) {
    thread = new Thread;
    thread->id = next_id();
    pthread_setspecific(thread_key, thread);
    if (syscall(SYS_gettid) == getpid()) {
      [[maybe_unused]] static thread_local ExitWatch watch;
    }
  }
  return *thread;
}

void start_thread(void* (*body)(void*), void* argument) {
  sigset_t all, previous;  // signals belong to the program's own threads
  sigfillset(&all);
  sigdelset(&all, SIGSEGV);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  pthread_t thread;
  if (int error = pthread_create(&thread, nullptr, body, argument)) {
    die("cannot start a thread: %s", strerror(error));
  }
  pthread_detach(thread);
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
}

void watch_exit_and_fork() {
  atexit(begin_exit);
  pthread_atfork([] { pthread_mutex_lock(&the_lock); }, [] { pthread_mutex_unlock(&the_lock); },
                 [] {
                   forked = true;
                   pthread_mutex_unlock(&the_lock);
                 });
}

Call::Call(std::string_view symbol, Need need) {
  Thread& thread = this_thread();
  if (need != Need::kNothing) {
    if (forked) die("%s was called in a child forked after cuInit", symbol.data());
    if (thread.runs_callbacks) die("%s was called from a callback", symbol.data());
  }
  if (!thread.unobserved && !exiting) status = observe(plain_name(symbol));
  if (need != Need::kNothing && exiting) status = CUDA_ERROR_DEINITIALIZED;
  if (need == Need::kInitialized && !initialized && !status) status = CUDA_ERROR_NOT_INITIALIZED;
}

}  // namespace sim
