#pragma once

#include <thread>

#include "absl/synchronization/notification.h"
#include "wire/channel.h"
#include "worker/engine/mailbox.h"

namespace sfi {

// The two threads that move messages between the stream and the engine's mailboxes, so that the engine neither parses
// nor blocks on the socket.
//
// When the stream ends, the inbox closes. If the link is not destroyed soon after, because the worker is loading or in
// a long step, the link ends the process: nobody wants the result, and the next worker needs the memory.
class ServerLink {
 public:
  // `channel` outlives the link.
  explicit ServerLink(wire::WorkerChannel& channel);
  // Sends what is in the outbox, then ends the stream.
  ~ServerLink();
  ServerLink(const ServerLink&) = delete;
  ServerLink& operator=(const ServerLink&) = delete;

  Mailbox<wire::Commands>& inbox() { return inbox_; }
  Mailbox<wire::FromWorker>& outbox() { return outbox_; }

 private:
  void ReadUntilClosed();
  void WriteUntilClosed();

  wire::WorkerChannel& channel_;
  Mailbox<wire::Commands> inbox_;
  Mailbox<wire::FromWorker> outbox_;
  absl::Notification destroyed_;
  std::thread reader_;
  std::thread writer_;
};

}  // namespace sfi
