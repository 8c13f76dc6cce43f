// Making and ending NCCL's communicators. The host waits in these calls.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <sstream>

#include "communicator.h"

using namespace stand_in;

namespace {

Messages gather_on_host(ncclComm_t comm, std::string purpose, const std::string& mine) {
  Messages all;
  auto exchange = among_all(
      comm, "host", purpose, [&](int) { return std::string_view(mine); },
      [&](const Messages& messages) { all = messages; });
  auto attempt = attempt_exchanges(comm, {exchange});
  while (lock_device(), !attempt()) usleep(2000);
  return all;
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

ncclResult_t join(ncclComm_t* comm, std::string name, int rank, int size) {
  *comm = new ncclComm{name, rank, size};
  auto host = "host:" + variable("NCCL_HOSTID");
  bool has_only_network = variable("NCCL_P2P_DISABLE") == "1" && variable("NCCL_SHM_DISABLE") == "1";
  auto places = gather_on_host(*comm, "place", std::to_string(getpid()) + " " + host);
  for (int peer = 0; peer < size; peer++) {
    bool is_remote = has_only_network || !places[peer].ends_with(" " + host);
    if (is_remote) (*comm)->remote_pids[peer] = std::stoi(places[peer]);
  }
  auto gpu = std::to_string(current_device) + " of " + host;
  auto gpus = gather_on_host(*comm, "init", gpu);
  std::sort(gpus.begin(), gpus.end());
  if (std::adjacent_find(gpus.begin(), gpus.end()) == gpus.end()) return ncclSuccess;
  std::fputs("stand-in: Duplicate GPU detected\n", stderr);
  return ncclInvalidUsage;
}

}  // namespace

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  std::snprintf(id->internal, sizeof id->internal, "%08x%08x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return join(comm, id.internal, rank, size);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  return join(comm, id.internal, rank, size);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* comm, ncclConfig_t*) {
  auto choices = gather_on_host(parent, "split", std::to_string(color) + " " + std::to_string(key));
  auto name = parent->name + "-" + std::to_string(parent->splits++) + "-" + std::to_string(color);
  *comm = nullptr;
  if (color == NCCL_SPLIT_NOCOLOR || parent->is_aborted) return ncclSuccess;
  int rank = 0, size = 0;
  for (int peer = 0; peer < parent->size; peer++) {
    int peer_color, peer_key;
    std::istringstream(choices[peer]) >> peer_color >> peer_key;
    if (peer_color != color) continue;
    size++;
    rank += std::pair(peer_key, peer) < std::pair(key, parent->rank);
  }
  return join(comm, name, rank, size);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  auto lock = lock_device();
  wait_for(lock, comm->last);
  return ncclSuccess;
}

// NCCL's manual allows this call to wait for the other ranks, so a test may choose that it does.
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  ncclCommFinalize(comm);
  if (std::getenv("STAND_IN_DESTROY_WAITS")) gather_on_host(comm, "destroy", "");
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm) comm->is_aborted = true;
  return ncclSuccess;
}

// A dead peer is an error only across the network, and not between the GPUs of one host.
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  *error = comm ? comm->async_error.load() : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommRegister(const ncclComm_t, void* buffer, size_t, void** handle) {
  *handle = buffer;
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(const ncclComm_t, void*) { return ncclSuccess; }

}  // extern "C"
