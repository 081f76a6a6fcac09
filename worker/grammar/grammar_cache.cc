#include "worker/grammar/grammar_cache.h"

#include <algorithm>
#include <utility>

#include "common/status_macros.h"

namespace sfi {
namespace {

constexpr int kCompilers = 2;  // so that one slow grammar holds up no other
constexpr int64_t kMaxGrammars = 256;

// A failure that was not the grammar's may not happen again.
bool IsWorthKeeping(const Compilation& entry) {
  return entry.grammar.ok() || absl::IsInvalidArgument(entry.grammar.status());
}

}  // namespace

GrammarCache::GrammarCache(const GrammarOptions& options, std::function<void()> on_done)
    : options_(options), on_done_(std::move(on_done)) {
  for (int i = 0; i < kCompilers; ++i) threads_.emplace_back([this] { CompileUntilStopped(); });
}

GrammarCache::~GrammarCache() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
}

std::shared_ptr<const Compilation> GrammarCache::Get(const GrammarSpec& spec, ClientId client) {
  const std::lock_guard lock(mutex_);
  const auto known = std::ranges::find_if(recent_last_, [&](const std::shared_ptr<Compilation>& entry) {
    return entry->spec.strict == spec.strict && entry->spec.structural_tag == spec.structural_tag;
  });
  if (known == recent_last_.end()) {
    Trim();
    recent_last_.emplace_back(std::make_shared<Compilation>())->spec = spec;
    recent_last_.back()->client = client;
    changed_.notify_one();
    return recent_last_.back();
  }
  if ((*known)->done) recent_last_.splice(recent_last_.end(), recent_last_, known);
  if (!(*known)->begun) changed_.notify_one();  // it may have been passed over
  return *known;
}

void GrammarCache::CompileUntilStopped() {
  CompilerProcess process(options_);
  while (const std::shared_ptr<Compilation> entry = AwaitWork()) {
    entry->grammar = Compile(entry->spec, process);
    entry->bytes =
        std::ssize(entry->spec.structural_tag) + (entry->grammar.ok() ? entry->grammar->MemorySizeBytes() : 0);
    {
      const std::lock_guard lock(mutex_);
      entry->done = true;
      Trim();
    }
    on_done_();
  }
}

std::shared_ptr<Compilation> GrammarCache::AwaitWork() {
  std::unique_lock lock(mutex_);
  for (; !stopping_; changed_.wait(lock)) {
    for (const bool twice_in_a_row : {false, true}) {
      for (const std::shared_ptr<Compilation>& entry : recent_last_) {
        if (!twice_in_a_row && entry->client == served_last_) continue;
        if (entry.use_count() == 1 || std::exchange(entry->begun, true)) continue;
        served_last_ = entry->client;
        return entry;
      }
    }
  }
  return nullptr;
}

absl::StatusOr<xgrammar::CompiledGrammar> GrammarCache::Compile(const GrammarSpec& spec, CompilerProcess& trial) try {
  SFI_RETURN_IF_ERROR(trial.Try(spec));
  std::call_once(compiler_made_, [this] { compiler_ = MakeCompiler(options_.token_bytes, options_.vocab_size); });
  return compiler_->CompileStructuralTag(spec.structural_tag);
} catch (const std::exception& error) {
  return absl::InternalError(error.what());
}

void GrammarCache::Trim() {
  int64_t count = 0;
  int64_t bytes = 0;
  for (auto next = recent_last_.end(); next != recent_last_.begin();) {
    const std::shared_ptr<Compilation>& entry = *--next;
    bool keep = entry.use_count() > 1;  // someone waits for it
    if (entry->done) {
      keep = IsWorthKeeping(*entry) && count < kMaxGrammars && bytes + entry->bytes <= options_.cache_bytes;
      count += keep ? 1 : 0;
      bytes += keep ? entry->bytes : 0;
    }
    if (!keep) next = recent_last_.erase(next);
  }
}

}  // namespace sfi
