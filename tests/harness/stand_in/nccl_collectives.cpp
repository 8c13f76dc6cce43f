// NCCL's collectives, sends and receives. They run on a stream, and the host goes on.
//
// A collective ends once all ranks have reached one of the same kind, size and root. On GPUs, one
// that does not match may also crash or give wrong values. Here it always hangs.
#include <utility>

#include "communicator.h"

using namespace stand_in;

namespace {

thread_local int group_depth = 0;
thread_local std::map<std::pair<ncclComm_t, cudaStream_t>, std::vector<Exchange>> grouped;

ncclResult_t submit(ncclComm_t comm, cudaStream_t stream, Exchange exchange) {
  ncclGroupStart();
  grouped[{comm, stream}].push_back(exchange);
  return ncclGroupEnd();
}

std::string signature(std::string kind, size_t bytes, int root = 0) {
  return kind + "-" + std::to_string(bytes) + "-" + std::to_string(root);
}

// What a rank sends to each peer.

std::string_view view(const void* input, size_t bytes, size_t offset = 0) {
  return {static_cast<const char*>(input) + offset, bytes};
}

auto whole(const void* input, size_t bytes) {
  return [=](int) { return view(input, bytes); };
}

auto slices(const void* input, size_t bytes) {
  return [=](int peer) { return view(input, bytes, peer * bytes); };
}

auto only_to(int root, const void* input, size_t bytes) {
  return [=](int peer) { return view(input, peer == root ? bytes : 0); };
}

// What it does with their messages.

auto concatenate_into(void* output) {
  return [=](const Messages& messages) {
    auto* next = static_cast<char*>(output);
    for (const auto& message : messages) next += message.copy(next, message.size());
  };
}

auto reduce_into(void* output, ncclDataType_t type, ncclRedOp_t operation) {
  return [=](const Messages& messages) { reduce(messages, output, type, operation); };
}

template <class Send, class Deliver>
ncclResult_t collective(ncclComm_t comm, cudaStream_t stream, std::string signature, Send send,
                        Deliver deliver) {
  return submit(comm, stream, among_all(comm, "collective", signature, send, deliver));
}

}  // namespace

extern "C" {

ncclResult_t ncclGroupStart() {
  group_depth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (--group_depth) return ncclSuccess;
  auto lock = lock_device();
  for (const auto& [where, exchanges] : std::exchange(grouped, {})) {
    launch(where.second, [comm = where.first, exchanges = exchanges](cudaStream_t on) {
      comm->last = enqueue(on, {attempt_exchanges(comm, exchanges), {comm->last}});
    });
  }
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  auto bytes = bytes_of(count, type);
  return collective(comm, stream, signature("all_reduce", bytes), whole(input, bytes),
                    reduce_into(output, type, operation));
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                        ncclRedOp_t operation, int root, ncclComm_t comm, cudaStream_t stream) {
  auto bytes = bytes_of(count, type);
  return collective(comm, stream, signature("reduce", bytes, root), only_to(root, input, bytes),
                    reduce_into(output, type, operation));
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  auto bytes = bytes_of(count, type);
  return collective(comm, stream, signature("reduce_scatter", bytes), slices(input, bytes),
                    reduce_into(output, type, operation));
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  auto bytes = bytes_of(count, type);
  return collective(comm, stream, signature("all_gather", bytes), whole(input, bytes),
                    concatenate_into(output));
}

ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  auto bytes = bytes_of(count, type);
  return collective(comm, stream, signature("gather", bytes, root), only_to(root, input, bytes),
                    concatenate_into(output));
}

ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  auto bytes = bytes_of(count, type);
  return collective(comm, stream, signature("all_to_all", bytes), slices(input, bytes),
                    concatenate_into(output));
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  auto bytes = bytes_of(count, type);
  return collective(comm, stream, signature("broadcast", bytes, root),
                    whole(input, comm->rank == root ? bytes : 0), concatenate_into(output));
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

// A send does not wait for its receive, as a small one does not on GPUs.
ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  auto bytes = bytes_of(count, type);
  return submit(comm, stream, {"p2p", signature("p2p", bytes), {{peer, view(input, bytes)}}});
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  auto expected = signature("p2p", bytes_of(count, type));
  return submit(comm, stream, {"p2p", expected, {}, {peer}, concatenate_into(output)});
}

}  // extern "C"
