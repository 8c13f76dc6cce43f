// How the stand-in's ranks reach each other: each message is a file in $STAND_IN_DIR.
#pragma once

// nccl.h includes these and uses none of them. They need headers that pip does not bring.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>

#include <atomic>
#include <map>
#include <string>
#include <string_view>

#include "device.h"

struct ncclComm {
  std::string name;
  int rank, size;
  int splits = 0;
  std::atomic<bool> is_aborted = false;
  std::atomic<ncclResult_t> async_error = ncclSuccess;
  std::map<int, int> remote_pids;       // of the ranks that NCCL would reach over the network
  stand_in::WorkPtr last;               // its calls run in order, whatever their streams
  std::map<std::string, long> counts;   // of the messages so far on each route
};

namespace stand_in {

using Messages = std::vector<std::string>;

// One rank's part in a call. A message is received only by a call with the same signature and
// the same place in its channel. So calls that do not match never end.
struct Exchange {
  std::string channel, signature;
  std::vector<std::pair<int, std::string_view>> sends;
  std::vector<int> sources;
  std::function<void(const Messages&)> deliver;  // gets one message for each source
};

// An exchange of each rank with each rank, itself included.
Exchange among_all(ncclComm_t comm, std::string channel, std::string signature,
                   std::function<std::string_view(int peer)> message_for,
                   std::function<void(const Messages&)> deliver);

// Sends everything at its first call, and succeeds once everything has been received.
Attempt attempt_exchanges(ncclComm_t comm, std::vector<Exchange> exchanges);

// Reduces the messages, element by element and in the order of the ranks.
void reduce(const Messages& messages, void* result, ncclDataType_t type, ncclRedOp_t operation);
size_t bytes_of(size_t count, ncclDataType_t type);

}  // namespace stand_in
