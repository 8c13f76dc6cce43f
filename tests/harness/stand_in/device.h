// The stand-in GPU: it runs work in stream order, while the host goes on.
#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

namespace stand_in {

struct Work;
using WorkPtr = std::shared_ptr<Work>;

// Called again and again, until it returns true.
using Attempt = std::function<bool()>;

struct Work {
  Attempt attempt;
  std::vector<WorkPtr> after;
  bool calls_python = false;
  bool done = false;
  std::chrono::steady_clock::time_point done_at;
};

// Puts work on a stream. A graph keeps these, and calls them again at each replay.
using Launch = std::function<void(cudaStream_t)>;
using Graph = std::vector<Launch>;

struct Stream {
  WorkPtr last;
  Graph* capture = nullptr;
};

// Guards all state of the stand-in, but for what is a thread's own.
using Lock = std::unique_lock<std::mutex>;
Lock lock_device();

inline thread_local int current_device = 0;
inline thread_local bool is_called_by_kernel = false;  // one of kernels.py

// Once a kernel has failed, no more work runs, and the runtime's calls return this.
inline cudaError_t sticky_error = cudaSuccess;

// These need the lock.
Stream& stream_of(cudaStream_t handle);
void end_capture(Graph* graph);
WorkPtr enqueue(cudaStream_t handle, Work work);
void launch(cudaStream_t handle, Launch launch);
bool is_done(const WorkPtr& work);
cudaError_t wait_for(Lock& lock, WorkPtr work);
cudaError_t wait_for_all(Lock& lock);

}  // namespace stand_in
