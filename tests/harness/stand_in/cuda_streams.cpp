// The CUDA runtime's streams, events and graphs.
#include <cstdio>
#include <map>

#include "device.h"

using namespace stand_in;

namespace {

// What its stream held when it was recorded.
auto& events = *new std::map<cudaEvent_t, Stream>;

template <class Handle>
cudaError_t make_handle(Handle* handle) {
  *handle = reinterpret_cast<Handle>(new char);
  return cudaSuccess;
}

cudaError_t query(const WorkPtr& work) {
  return sticky_error || is_done(work) ? sticky_error : cudaErrorNotReady;
}

}  // namespace

extern "C" {

// Whether a kernel could run this instant.
bool stand_in_is_idle(cudaStream_t handle) {
  auto lock = lock_device();
  auto& stream = stream_of(handle);
  return !stream.capture && !sticky_error && is_done(stream.last);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  auto lock = lock_device();
  Work work{[=] { return function(argument), true; }};
  work.calls_python = true;
  launch(stream, [=](cudaStream_t on) { enqueue(on, work); });
  return sticky_error;
}

cudaError_t cudaDeviceSynchronize() {
  auto lock = lock_device();
  return wait_for_all(lock);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return make_handle(stream);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return make_handle(stream);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  auto lock = lock_device();
  return query(stream_of(stream).last);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  auto lock = lock_device();
  if (stream_of(stream).capture) return cudaErrorStreamCaptureUnsupported;
  return wait_for(lock, stream_of(stream).last);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  auto lock = lock_device();
  const auto& recorded = events.at(event);
  if (recorded.capture) {
    stream_of(stream).capture = recorded.capture;  // this is how a stream joins a capture
  } else {
    enqueue(stream, {nullptr, {recorded.last}});
  }
  return sticky_error;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  auto lock = lock_device();
  make_handle(event);
  events[*event] = {};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  auto lock = lock_device();
  events.erase(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  auto lock = lock_device();
  if (!stream_of(stream).capture) enqueue(stream, {});  // notes the time
  events.at(event) = stream_of(stream);
  return sticky_error;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  auto lock = lock_device();
  if (events.count(event)) return query(events.at(event).last);
  std::fputs("stand-in: cudaEventQuery got no live event\n", stderr);
  return cudaErrorInvalidResourceHandle;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  auto lock = lock_device();
  return wait_for(lock, events.at(event).last);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  auto lock = lock_device();
  auto first = events.at(start).last, last = events.at(end).last;
  if (!first || !last) return cudaErrorInvalidResourceHandle;
  if (!first->done || !last->done) return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(last->done_at - first->done_at).count();
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  auto lock = lock_device();
  stream_of(stream).capture = new Graph;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  auto lock = lock_device();
  *graph = reinterpret_cast<cudaGraph_t>(stream_of(stream).capture);
  end_capture(stream_of(stream).capture);
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData**, size_t* dependency_count) {
  auto lock = lock_device();
  auto* capture = stream_of(stream).capture;
  *status = capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (id) *id = reinterpret_cast<uintptr_t>(capture);
  if (graph) *graph = reinterpret_cast<cudaGraph_t>(capture);
  if (dependencies) *dependencies = nullptr;
  if (dependency_count) *dependency_count = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = reinterpret_cast<Graph*>(graph)->size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

// A replay takes the order of the capture, on one stream.
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  auto lock = lock_device();
  for (const auto& node : *reinterpret_cast<Graph*>(executable)) launch(stream, node);
  return sticky_error;
}

}  // extern "C"
