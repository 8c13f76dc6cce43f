#include "device.h"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <condition_variable>
#include <list>
#include <map>
#include <thread>

namespace stand_in {
namespace {

using namespace std::chrono_literals;

// Never destroyed, since the device's thread runs until the process is gone.
auto& mutex = *new std::mutex;
auto& changed = *new std::condition_variable;
auto& pending = *new std::list<WorkPtr>;
auto& streams = *new std::map<std::pair<cudaStream_t, int>, Stream>;
bool is_in_python = false;

// Found at run time, because programs other than Python inherit LD_PRELOAD too.
template <class Signature>
Signature* python(const char* name) {
  return reinterpret_cast<Signature*>(dlsym(RTLD_DEFAULT, name));
}

bool is_ready(const Work& work) {
  return std::all_of(work.after.begin(), work.after.end(), is_done);
}

void finish(Work& work) {
  work = Work{};
  work.done = true;
  work.done_at = std::chrono::steady_clock::now();
}

bool attempt(Lock& lock, Work& work) {
  if (!work.calls_python) return !work.attempt || work.attempt();
  is_in_python = true;
  changed.notify_all();
  lock.unlock();
  if (python<int()>("Py_IsInitialized")()) work.attempt();
  lock.lock();
  is_in_python = false;
  return true;
}

bool advance(Lock& lock) {
  bool has_advanced = false;
  for (auto next = pending.begin(); next != pending.end();) {
    if (sticky_error || (is_ready(**next) && attempt(lock, **next))) {
      finish(**next);
      next = pending.erase(next);
      has_advanced = true;
      changed.notify_all();
    } else {
      ++next;
    }
  }
  return has_advanced;
}

void run_device() {
  constexpr auto shortest = 100us, longest = 10'000us;
  auto lock = lock_device();
  for (auto pause = shortest;;) {
    changed.wait(lock, [] { return !pending.empty(); });
    pause = advance(lock) ? shortest : std::min(pause * 5 / 4, longest);
    changed.wait_for(lock, pause);
  }
}

void start_device() {
  pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  std::thread(run_device).detach();
}

// A waiting host keeps the GIL if it has it, as it would on a GPU. The exceptions are our own
// doing: our kernels need the GIL, and they take it again where torch has released it.
bool must_lend_the_gil() {
  return (is_in_python || is_called_by_kernel) && python<int()>("PyGILState_Check")();
}

void wait_without_the_gil(Lock& lock, const WorkPtr& work) {
  void* thread_state = python<void*()>("PyEval_SaveThread")();
  changed.wait(lock, [&] { return is_called_by_kernel ? is_done(work) : !is_in_python; });
  lock.unlock();
  python<void(void*)>("PyEval_RestoreThread")(thread_state);
  lock.lock();
}

}  // namespace

Lock lock_device() { return Lock(mutex); }

Stream& stream_of(cudaStream_t handle) {
  return streams[{handle, handle ? 0 : current_device}];  // each device has a null stream
}

void end_capture(Graph* graph) {
  for (auto& [_, stream] : streams) {
    if (stream.capture == graph) stream.capture = nullptr;
  }
}

WorkPtr enqueue(cudaStream_t handle, Work described) {
  static std::once_flag started;
  std::call_once(started, start_device);
  auto work = std::make_shared<Work>(std::move(described));
  auto& stream = stream_of(handle);
  work->after.push_back(stream.last);
  stream.last = work;
  if (sticky_error ||
      (!work->calls_python && is_ready(*work) && (!work->attempt || work->attempt()))) {
    finish(*work);
  } else {
    pending.push_back(work);
    changed.notify_all();
  }
  return work;
}

void launch(cudaStream_t handle, Launch launch) {
  if (auto* graph = stream_of(handle).capture) {
    graph->push_back(launch);
  } else {
    launch(handle);
  }
}

bool is_done(const WorkPtr& work) { return !work || work->done; }

cudaError_t wait_for(Lock& lock, WorkPtr work) {
  while (!is_done(work)) {
    if (must_lend_the_gil()) {
      wait_without_the_gil(lock, work);
    } else {
      changed.wait(lock);
    }
  }
  return sticky_error;
}

cudaError_t wait_for_all(Lock& lock) {
  for (const auto& work : std::list(pending)) wait_for(lock, work);
  return sticky_error;
}

}  // namespace stand_in
