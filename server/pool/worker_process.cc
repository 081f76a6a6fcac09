#include "server/pool/worker_process.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <filesystem>
#include <system_error>
#include <thread>
#include <variant>

#include "absl/strings/str_cat.h"
#include "server/pool/log_relay.h"

namespace sfi {
namespace {

constexpr auto kExitGrace = std::chrono::seconds(5);
constexpr auto kExitPoll = std::chrono::milliseconds(5);

std::string ErrnoText() { return std::generic_category().message(errno); }

// Runs between fork and exec in a program with threads, so it makes only async-signal-safe calls.
[[noreturn]] void BecomeWorker(const char* program, const char* log_level, int socket, int log, pid_t parent) {
  setsid();
  if (log >= 0) dup2(log, STDERR_FILENO);
  // The end of the stream stops a worker too, but not one that is loading or hung.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() == parent && dup2(socket, wire::kWorkerDescriptor) >= 0) {
    fcntl(wire::kWorkerDescriptor, F_SETFD, 0);
    closefrom(wire::kWorkerDescriptor + 1);  // above all, the listening sockets
    execl(program, program, "--log-level", log_level, nullptr);
  }
  _exit(127);
}

std::string DescribeEnding(int status) {
  if (!WIFSIGNALED(status)) return absl::StrCat("exited with status ", WEXITSTATUS(status));
  const char* name = sigabbrev_np(WTERMSIG(status));
  return name != nullptr ? absl::StrCat("was killed by SIG", name)
                         : absl::StrCat("was killed by signal ", WTERMSIG(status));
}

}  // namespace

std::string WorkerBesideThisProgram() {
  std::error_code ignored;  // Spawn reports a path that leads nowhere
  return std::filesystem::read_symlink("/proc/self/exe", ignored).replace_filename("sfi-worker");
}

absl::StatusOr<std::unique_ptr<WorkerProcess>> WorkerProcess::Spawn(const std::string& program, bool relays_log) {
  if (access(program.c_str(), X_OK) != 0) {
    return absl::FailedPreconditionError(absl::StrCat("cannot run the worker program ", program, ": ", ErrnoText()));
  }
  std::array<int, 2> sockets{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets.data()) != 0) {
    return absl::ResourceExhaustedError(absl::StrCat("cannot make a worker's socket: ", ErrnoText()));
  }
  std::array log = {-1, -1};
  if (relays_log && pipe2(log.data(), O_CLOEXEC) != 0) spdlog::warn("cannot relay a worker's log: {}", ErrnoText());
  const auto level_name = spdlog::level::to_string_view(spdlog::get_level());
  const std::string log_level(level_name.begin(), level_name.end());
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child == 0) BecomeWorker(program.c_str(), log_level.c_str(), sockets[1], log[1], parent);
  if (child < 0) {
    absl::Status error = absl::ResourceExhaustedError(absl::StrCat("cannot start a worker: ", ErrnoText()));
    for (const int descriptor : {sockets[0], sockets[1], log[0], log[1]}) {
      if (descriptor >= 0) close(descriptor);
    }
    return error;
  }
  close(sockets[1]);
  std::unique_ptr<WorkerProcess> process(new WorkerProcess(child, sockets[0]));
  if (log[0] >= 0) {
    close(log[1]);
    process->log_relay_ = std::thread(RelayLog, log[0], child);
  }
  return process;
}

WorkerProcess::~WorkerProcess() {
  Stop();
  if (log_relay_.joinable()) log_relay_.join();
}

absl::StatusOr<WorkerLimits> WorkerProcess::Start(const WorkerOptions& options, const ProgressCallback& on_progress) {
  channel_.Send(options).IgnoreError();  // if the worker has gone, Receive says so
  for (auto message = channel_.Receive(); message.ok(); message = channel_.Receive()) {
    if (const auto* limits = std::get_if<WorkerLimits>(&*message)) return *limits;
    if (const auto* failure = std::get_if<wire::StartFailure>(&*message)) return failure->status;
    const auto* progress = std::get_if<wire::LoadProgress>(&*message);
    if (progress == nullptr) return absl::InternalError("the worker reported a step before it had started");
    if (on_progress) on_progress(*progress);
  }
  return absl::UnavailableError(absl::StrCat("the worker ", Stop(), " while loading the model"));
}

void WorkerProcess::Kill() {
  const std::lock_guard lock(mutex_);
  if (ending_.empty()) kill(pid_, SIGKILL);
  channel_.Shutdown();
}

std::string WorkerProcess::Stop() {
  channel_.Shutdown();
  const auto deadline = std::chrono::steady_clock::now() + kExitGrace;
  while (!Reap()) {
    if (std::chrono::steady_clock::now() > deadline) Kill();
    std::this_thread::sleep_for(kExitPoll);
  }
  return ending_;
}

bool WorkerProcess::Reap() {
  const std::lock_guard lock(mutex_);
  if (!ending_.empty()) return true;
  int status = 0;
  const pid_t reaped = waitpid(pid_, &status, WNOHANG);
  if (reaped == 0) return false;
  ending_ = reaped == pid_ ? DescribeEnding(status) : "ended";  // an ignored SIGCHLD leaves no status
  return true;
}

}  // namespace sfi
