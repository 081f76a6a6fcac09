#include "server/core/frontend.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/core/api_keys.h"
#include "server/core/grammar.h"
#include "server/pool/worker_process.h"
#include "server/text/boundary_tokens.h"

namespace sfi {
namespace {

int32_t ThreadsFor(int32_t cores_each, int32_t least, int32_t most) {
  return std::clamp(static_cast<int32_t>(std::thread::hardware_concurrency()) / cores_each, least, most);
}

// A client's large requests have a lane of their own, so that behind a gateway they do not hold up its small ones.
uint64_t TextLane(const Caller& caller) {
  constexpr int64_t kLargeBytes = 256 << 10;
  return 2 * caller.client() + (caller.bytes() > kLargeBytes ? 1 : 0);
}

PoolOptions MakePoolOptions(const ServerOptions& options, const ServedModel& model) {
  PoolOptions pool{.program = options.worker_program.empty() ? WorkerBesideThisProgram() : options.worker_program,
                   .worker = options.worker,
                   .stall_timeout = std::chrono::duration<double>(options.worker_stall_timeout_s),
                   .relays_logs = options.json_logs};
  WorkerOptions& worker = pool.worker;
  worker.num_workers = options.num_workers;
  for (const auto& [name, policy] : model.policies) worker.MakeRoomFor(policy);
  if (model.tokenizer) {
    worker.boundary_tokens = BoundaryTokens(*model.tokenizer);
    worker.token_bytes = GrammarVocabulary(*model.tokenizer, model.vocab_size);
  }
  std::erase_if(worker.boundary_tokens, [&](int32_t token) { return token >= model.vocab_size; });
  return pool;
}

}  // namespace

Frontend::Frontend(const ServerOptions& options, ServedModel model)
    : options_(options),
      model_(std::move(model)),
      metrics_(model_.names.front(), options.num_workers, model_.PolicyNames()),
      cache_epochs_(options.api_keys.size() + 1),
      notifier_(ThreadsFor(/*cores_each=*/4, /*least=*/1, /*most=*/4)),
      text_threads_(ThreadsFor(/*cores_each=*/2, /*least=*/4, /*most=*/8) + 1, /*spare_threads=*/1),
      reply_threads_(ThreadsFor(/*cores_each=*/4, /*least=*/2, /*most=*/4) + 1, /*spare_threads=*/1) {}

absl::StatusOr<std::shared_ptr<Caller>> Frontend::Authorize(std::string_view authorization, ClientId address,
                                                            std::string_view api_key) {
  std::optional<int32_t> key = FindApiKey(options_.api_keys, authorization);
  if (!key) key = FindApiKey(options_.api_keys, std::string("Bearer ").append(api_key));
  if (key) return std::make_shared<Caller>(*key, address, request_bytes_, metrics_);
  metrics_.CountRefusal(Refusal::kUnauthenticated);
  return absl::UnauthenticatedError("the API key is missing or wrong: send `authorization: Bearer KEY`");
}

absl::StatusOr<Admission::Ticket> Frontend::Admit(ClientId client) {
  absl::StatusOr<Admission::Ticket> ticket = admission_.Admit(client);
  if (!ticket.ok()) {
    metrics_.CountRefusal(absl::IsResourceExhausted(ticket.status()) ? Refusal::kQueueFull : Refusal::kUnavailable);
  }
  return ticket;
}

absl::StatusOr<std::shared_ptr<GenerationStream>> Frontend::Generate(std::shared_ptr<const Caller> caller,
                                                                     RequestBuilder build,
                                                                     std::function<void()> on_output,
                                                                     std::string request_id) {
  const ClientId client = caller->client();
  SFI_ASSIGN_OR_RETURN(Admission::Ticket ticket, Admit(client));
  const uint64_t lane = TextLane(*caller);
  const int32_t key = caller->key();
  GenerationStream::Context context{.model = &model_,
                                    .pool = pool_.get(),
                                    .metrics = &metrics_,
                                    .notifier = &notifier_,
                                    .next_id = &next_id_,
                                    .admit = [this, client] { return Admit(client); },
                                    .caller = std::move(caller),
                                    .cache_scope = absl::StrCat(key, ":", cache_epochs_[key].load(), ":")};
  auto stream = std::make_shared<GenerationStream>(std::move(request_id), std::move(context), std::move(ticket),
                                                   std::move(on_output));
  text_threads_.Post([stream, build = std::move(build)] { stream->Start(build); }, lane);
  return stream;
}

absl::Status Frontend::RunTextJob(std::shared_ptr<const Caller> caller, std::function<void(const ServedModel&)> job) {
  SFI_ASSIGN_OR_RETURN(Admission::Ticket ticket, Admit(caller->client()));
  const uint64_t lane = TextLane(*caller);
  const auto place = std::make_shared<Admission::Ticket>(std::move(ticket));
  text_threads_.Post([this, job = std::move(job), place, caller = std::move(caller)] { job(model_); }, lane);
  return absl::OkStatus();
}

absl::StatusOr<const ServedModel*> Frontend::model() const {
  SFI_RETURN_IF_ERROR(admission_.CheckOpen());
  return &model_;
}

absl::Status Frontend::Liveness() const {
  if (!opened_) return absl::UnavailableError("the model is still loading");
  return pool_->status().stuck ? absl::UnavailableError("no worker is making progress") : absl::OkStatus();
}

absl::Status Frontend::Readiness() const {
  SFI_RETURN_IF_ERROR(admission_.CheckOpen());
  return pool_->status().any_up ? absl::OkStatus() : absl::UnavailableError("no worker is up");
}

void Frontend::StartWorkers(std::function<void()> on_change) {
  pool_ = std::make_unique<WorkerPool>(MakePoolOptions(options_, model_), metrics_, std::move(on_change));
}

void Frontend::Open(const WorkerLimits& limits) {
  model_.limits = limits;
  opened_ = true;
  admission_.Open(int64_t{limits.max_num_seqs} * options_.num_workers, options_.max_queued_requests);
}

void Frontend::StopWorkers() { pool_->Stop(); }

}  // namespace sfi
