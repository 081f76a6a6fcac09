#pragma once

#include <sys/types.h>

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "common/worker_options.h"
#include "wire/channel.h"

namespace sfi {

// The path of the sfi-worker that lies beside the running program.
std::string WorkerBesideThisProgram();

// One sfi-worker child and the stream to it. The child is in a session of its own, so a terminal's Ctrl-C does not
// reach it. The kernel kills it when the thread that spawned it ends: spawn from a thread that outlives this object.
class WorkerProcess {
 public:
  using ProgressCallback = std::function<void(const wire::LoadProgress&)>;

  // With `relays_log`, its standard error goes through this program's log, and so takes that format.
  static absl::StatusOr<std::unique_ptr<WorkerProcess>> Spawn(const std::string& program, bool relays_log = false);
  ~WorkerProcess();  // calls Stop
  WorkerProcess(const WorkerProcess&) = delete;
  WorkerProcess& operator=(const WorkerProcess&) = delete;

  // The handshake: blocks until the model has loaded. The error is the worker's own, or says how it died.
  absl::StatusOr<WorkerLimits> Start(const WorkerOptions& options, const ProgressCallback& on_progress = {});

  wire::ServerChannel& channel() { return channel_; }
  pid_t pid() const { return pid_; }

  // Kills the child and wakes calls blocked on the channel. Does not block, and may come from any thread.
  void Kill();
  // Ends the stream and waits for the child to exit, killing it if it lingers. Returns how it ended, such as
  // "exited with status 1". May be called again.
  std::string Stop();

 private:
  WorkerProcess(pid_t pid, int socket) : pid_(pid), channel_(socket) {}
  bool Reap();

  const pid_t pid_;
  wire::ServerChannel channel_;
  std::mutex mutex_;    // keeps Kill from signalling a pid that has been reaped
  std::string ending_;  // empty until the child has been reaped
  std::thread log_relay_;
};

}  // namespace sfi
