#pragma once

#include <xgrammar/compiler.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/grammar/compiler_process.h"

namespace sfi {

struct Compilation {
  GrammarSpec spec;
  ClientId client = 0;  // that asked for it first
  bool begun = false;
  std::atomic<bool> done = false;  // from then on the rest is constant
  absl::StatusOr<xgrammar::CompiledGrammar> grammar;
  int64_t bytes = 0;
};

// Compiles grammars on threads of its own, each once, and keeps the most recent results, refusals included.
class GrammarCache {
 public:
  // `options` must outlive this. `on_done` is called on one of those threads after each compilation.
  GrammarCache(const GrammarOptions& options, std::function<void()> on_done);
  ~GrammarCache();

  // Returns at once. A compilation that nobody holds any more is not begun. No client has two begun in a row while
  // another waits.
  std::shared_ptr<const Compilation> Get(const GrammarSpec& spec, ClientId client = 0);

 private:
  void CompileUntilStopped();
  std::shared_ptr<Compilation> AwaitWork();  // null at the end
  absl::StatusOr<xgrammar::CompiledGrammar> Compile(const GrammarSpec& spec, CompilerProcess& trial);
  void Trim();

  const GrammarOptions& options_;
  const std::function<void()> on_done_;
  std::once_flag compiler_made_;
  std::optional<xgrammar::GrammarCompiler> compiler_;  // thread-safe

  std::mutex mutex_;  // guards the rest, and `begun`
  std::condition_variable changed_;
  std::list<std::shared_ptr<Compilation>> recent_last_;  // few enough to search
  ClientId served_last_ = 0;
  bool stopping_ = false;
  std::vector<std::jthread> threads_;
};

}  // namespace sfi
