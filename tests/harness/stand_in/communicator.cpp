#include "communicator.h"

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <sstream>

namespace stand_in {
namespace {

std::string next_path(ncclComm_t comm, const Exchange& exchange, int from, int to, bool is_send) {
  auto route = exchange.channel + "." + std::to_string(from) + "-" + std::to_string(to);
  auto place = std::to_string(comm->counts[route + (is_send ? " sent" : " received")]++);
  std::string folder = std::getenv("STAND_IN_DIR");
  return folder + "/" + comm->name + "." + route + "." + place + "." + exchange.signature;
}

void send(const std::string& path, std::string_view message) {
  auto partial = path + ".partial";
  std::ofstream(partial, std::ios::binary) << message;
  std::rename(partial.c_str(), path.c_str());
}

// Goes on where it left off. Returns whether all have come.
bool receive(const std::vector<std::string>& paths, Messages& received) {
  while (received.size() < paths.size()) {
    const auto& path = paths[received.size()];
    std::ifstream file(path, std::ios::binary);
    if (!file) return false;
    std::ostringstream message;
    message << file.rdbuf();
    received.push_back(message.str());
    std::remove(path.c_str());
  }
  return true;
}

bool has_died(int pid) {
  std::string stat;
  std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/stat"), stat);
  return stat.empty() || stat[stat.rfind(')') + 2] == 'Z';
}

// NCCL notices a closed connection only while it waits for data. The call still does not end.
void look_for_dead_peers(ncclComm_t comm, const Exchange& exchange,
                         const std::vector<std::string>& paths, size_t first_missing) {
  for (size_t index = first_missing; index < paths.size(); index++) {
    auto peer = comm->remote_pids.find(exchange.sources[index]);
    if (peer != comm->remote_pids.end() && has_died(peer->second) && !std::ifstream(paths[index])) {
      comm->async_error = ncclRemoteError;
    }
  }
}

struct Inbox {
  std::vector<std::string> paths;
  Messages received;
};

Inbox start(ncclComm_t comm, const Exchange& exchange) {
  for (auto [peer, message] : exchange.sends) {
    send(next_path(comm, exchange, comm->rank, peer, true), message);
  }
  Inbox inbox;
  for (int peer : exchange.sources) {
    inbox.paths.push_back(next_path(comm, exchange, peer, comm->rank, false));
  }
  return inbox;
}

}  // namespace

Exchange among_all(ncclComm_t comm, std::string channel, std::string signature,
                   std::function<std::string_view(int)> message_for,
                   std::function<void(const Messages&)> deliver) {
  Exchange exchange{channel, signature, {}, {}, deliver};
  for (int peer = 0; peer < comm->size; peer++) {
    exchange.sends.emplace_back(peer, message_for(peer));
    exchange.sources.push_back(peer);
  }
  return exchange;
}

Attempt attempt_exchanges(ncclComm_t comm, std::vector<Exchange> exchanges) {
  return [=, inboxes = std::vector<Inbox>()]() mutable {
    if (comm->is_aborted) return true;
    if (inboxes.empty()) {
      for (const auto& exchange : exchanges) inboxes.push_back(start(comm, exchange));
    }
    for (size_t index = 0; index < exchanges.size(); index++) {
      auto& [paths, received] = inboxes[index];
      if (receive(paths, received)) continue;
      look_for_dead_peers(comm, exchanges[index], paths, received.size());
      return false;
    }
    for (size_t index = 0; index < exchanges.size(); index++) {
      if (exchanges[index].deliver) exchanges[index].deliver(inboxes[index].received);
    }
    return true;
  };
}

}  // namespace stand_in
