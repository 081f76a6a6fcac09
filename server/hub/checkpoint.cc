#include "server/hub/checkpoint.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/status_context.h"
#include "base/status_macros.h"
#include "server/hub/files.h"
#include "server/hub/hub_client.h"
#include "server/hub/hub_settings.h"
#include "server/hub/model_cache.h"
#include "server/hub/retry.h"
#include "worker/model/model_config.h"

namespace sfi {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr std::chrono::seconds kLongestPause = std::chrono::hours(1);
constexpr char kConfig[] = "config.json";
constexpr char kTokenizer[] = "tokenizer.json";
constexpr char kWeightIndex[] = "model.safetensors.index.json";

struct Wanted : CheckpointRequest {
  bool only_tokenizer = false;

  // The hub is asked about this file to learn a revision's commit.
  const char* first_file() const { return only_tokenizer ? kTokenizer : kConfig; }
};

// Whether `path` stays inside the folder that it is appended to.
bool StaysInside(const std::string& path) {
  const std::vector<std::string> parts = absl::StrSplit(path, '/');
  return std::ranges::none_of(parts, [](const std::string& part) {
    return part.empty() || part == "." || part == ".." || std::ranges::any_of(part, absl::ascii_iscntrl);
  });
}

bool IsModelId(const std::string& model) {
  const auto allowed = [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("-_./", c); };
  return StaysInside(model) && std::ranges::count(model, '/') <= 1 && std::ranges::all_of(model, allowed) &&
         !absl::StrContains(model, "--");
}

absl::StatusOr<Checkpoint> ReadConfig(const fs::path& directory, const CheckpointRequest& request) {
  SFI_ASSIGN_OR_RETURN(std::string text, ReadFile(directory / kConfig));
  if (!request.config_overrides.empty()) {
    Json config = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    const Json overrides = Json::parse(request.config_overrides, nullptr, /*allow_exceptions=*/false);
    if (!overrides.is_object()) return absl::InvalidArgumentError("--hf-overrides is not a JSON object");
    if (config.is_object()) {  // or else ParseModelConfig says what is wrong with it
      config.merge_patch(overrides);
      text = config.dump();
    }
  }
  SFI_RETURN_IF_ERROR(CheckConfig(text, request));
  std::error_code error;
  return Checkpoint{.directory = fs::absolute(directory, error), .config = std::move(text)};
}

absl::StatusOr<Checkpoint> OpenFolder(const fs::path& directory, const Wanted& request) {
  if (!request.only_tokenizer) return ReadConfig(directory, request);
  if (!IsFile(directory / kTokenizer))
    return absl::NotFoundError(absl::StrCat(directory.string(), " lacks ", kTokenizer));
  std::error_code error;
  return Checkpoint{.directory = fs::absolute(directory, error)};
}

absl::StatusOr<std::set<std::string>> ReadShardNames(const fs::path& index_path) {
  SFI_ASSIGN_OR_RETURN(const std::string text, ReadFile(index_path));
  const Json index = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object()) {
    return absl::InvalidArgumentError(absl::StrCat(index_path.string(), " has no weight_map"));
  }
  std::set<std::string> names;
  for (const auto& [tensor, name] : map->items()) {
    if (!name.is_string() || !StaysInside(name.get<std::string>())) {
      return absl::InvalidArgumentError(
          absl::StrCat(index_path.string(), ": the entry of ", tensor, " is not a file inside the model's folder"));
    }
    names.insert(name.get<std::string>());
  }
  return names;
}

absl::StatusOr<RemoteFile> DescribePatiently(HubClient& hub, const std::string& revision, const std::string& name) {
  Retry retry;
  while (true) {
    absl::StatusOr<RemoteFile> file = hub.Describe(revision, name);
    if (!absl::IsUnavailable(file.status()) || !retry.Again()) return file;
  }
}

// Gathers the files of one commit: from the cache alone if `hub` is null.
class Snapshot {
 public:
  Snapshot(const ModelCache& cache, HubClient* hub, std::string commit)
      : cache_(cache), hub_(hub), commit_(std::move(commit)), directory_(cache.Snapshot(commit_)) {}

  absl::StatusOr<Checkpoint> Gather(const Wanted& request) {
    if (request.only_tokenizer) {
      SFI_RETURN_IF_ERROR(RequireTokenizer());
      return OpenFolder(directory_, request);
    }
    SFI_RETURN_IF_ERROR(Require(kConfig));
    SFI_ASSIGN_OR_RETURN(Checkpoint checkpoint, ReadConfig(directory_, request));
    // Optional files go first, so that a snapshot that has the required ones lacks nothing.
    SFI_RETURN_IF_ERROR(Fetch("generation_config.json").status());
    if (request.tokenizer) SFI_RETURN_IF_ERROR(RequireTokenizer());
    if (request.weights) SFI_RETURN_IF_ERROR(RequireWeights(request, checkpoint));
    return checkpoint;
  }

 private:
  absl::Status RequireTokenizer() {
    for (const char* name : {"tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"}) {
      SFI_RETURN_IF_ERROR(Fetch(name).status());
    }
    return Require(kTokenizer);
  }

  absl::Status RequireWeights(const CheckpointRequest& request, const Checkpoint& checkpoint) {
    SFI_ASSIGN_OR_RETURN(const bool sharded, Fetch(kWeightIndex));
    std::set<std::string> shards = {"model.safetensors"};
    if (sharded) {
      SFI_ASSIGN_OR_RETURN(shards, ReadShardNames(directory_ / kWeightIndex));
    }
    const bool cached =
        std::ranges::all_of(shards, [this](const std::string& name) { return IsFile(directory_ / name); });
    if (!cached && hub_ != nullptr && request.before_download) {
      SFI_RETURN_IF_ERROR(request.before_download(checkpoint));
    }
    for (const std::string& shard : shards) SFI_RETURN_IF_ERROR(Require(shard));
    return absl::OkStatus();
  }

  absl::Status Require(const std::string& name) {
    SFI_ASSIGN_OR_RETURN(const bool present, Fetch(name));
    if (present) return absl::OkStatus();
    if (hub_ == nullptr) return absl::NotFoundError(absl::StrCat(directory_.string(), " lacks ", name));
    return absl::NotFoundError(absl::StrCat("commit ", commit_, " of this model has no ", name));
  }

  // False if there is no such file.
  absl::StatusOr<bool> Fetch(const std::string& name) {
    if (IsFile(directory_ / name)) return true;
    if (hub_ == nullptr || cache_.KnownAbsent(commit_, name)) return false;
    absl::StatusOr<RemoteFile> file = DescribePatiently(*hub_, commit_, name);
    if (absl::IsNotFound(file.status())) return false;
    if (file.ok()) file->commit = commit_;
    const absl::Status status = file.ok() ? cache_.Add(*hub_, *file) : file.status();
    if (status.ok()) return true;
    return At("cannot download " + name, status);
  }

  const ModelCache& cache_;
  HubClient* hub_;
  std::string commit_;
  fs::path directory_;
};

absl::StatusOr<Checkpoint> FromCache(const ModelCache& cache, const Wanted& request) {
  const std::optional<std::string> commit = cache.CommitOf(request.revision);
  if (!commit) {
    return absl::NotFoundError(
        absl::StrCat(request.model, " is not a folder, and the cache does not hold its revision ", request.revision));
  }
  return Snapshot(cache, nullptr, *commit).Gather(request);
}

absl::StatusOr<std::string> LatestCommit(const ModelCache& cache, HubClient& hub, const Wanted& request) {
  const std::optional<std::string> cached = cache.CommitOf(request.revision);
  const bool have_copy = cached && IsFile(cache.Snapshot(*cached) / request.first_file());
  if (have_copy && IsCommit(request.revision)) return request.revision;
  const absl::StatusOr<RemoteFile> file = have_copy ? hub.Describe(request.revision, request.first_file())
                                                    : DescribePatiently(hub, request.revision, request.first_file());
  if (file.ok()) return file->commit;
  return At(
      absl::StrCat(request.model, " is not a folder, and its revision ", request.revision, " cannot be downloaded"),
      file.status());
}

absl::StatusOr<Checkpoint> FromHub(const ModelCache& cache, HubClient& hub, const Wanted& request) {
  SFI_ASSIGN_OR_RETURN(const std::string commit, LatestCommit(cache, hub, request));
  SFI_ASSIGN_OR_RETURN(Checkpoint checkpoint, Snapshot(cache, &hub, commit).Gather(request));
  // Last, so that the previous commit can still be served if this download is cut off.
  if (const absl::Status noted = cache.SetCommit(request.revision, commit); !noted.ok()) {
    spdlog::warn("{}", std::string{noted.message()});
  }
  return checkpoint;
}

absl::StatusOr<Checkpoint> ResolveId(const Wanted& request) {
  if (!StaysInside(request.revision)) {
    return absl::InvalidArgumentError(
        absl::StrCat("the revision '", request.revision, "' is no branch, tag or commit"));
  }
  SFI_ASSIGN_OR_RETURN(HubSettings settings, HubSettings::FromEnvironment());
  if (!request.download_dir.empty()) settings.cache = ExpandHome(request.download_dir);
  if (!request.token.empty()) settings.token = request.token;
  const ModelCache cache(settings.cache, request.model);
  absl::StatusOr<Checkpoint> cached = FromCache(cache, request);
  if (settings.offline) {
    return absl::IsNotFound(cached.status()) ? At("HF_HUB_OFFLINE is set", cached.status()) : cached;
  }

  // A whole copy is served at once, rather than after the hub's pause.
  HubClient hub(settings, request.model, cached.ok() ? std::chrono::seconds(0) : kLongestPause);
  absl::StatusOr<Checkpoint> latest = FromHub(cache, hub, request);
  if (latest.ok()) return latest;
  if (cached = FromCache(cache, request); cached.ok()) {
    spdlog::warn("Using the cached copy of {}: {}", request.model, std::string{latest.status().message()});
    return cached;
  }
  if (!absl::IsPermissionDenied(latest.status())) return latest;
  return absl::PermissionDeniedError(absl::StrCat(latest.status().message(),
                                                  ". Check the name; a gated or private model needs an HF_TOKEN ",
                                                  settings.token.empty() ? "(none is set)" : "that has access to it"));
}

absl::StatusOr<Checkpoint> Resolve(const Wanted& request) {
  std::error_code error;
  if (fs::is_directory(request.model, error)) return OpenFolder(request.model, request);
  if (IsFile(request.model)) {
    return absl::InvalidArgumentError(
        absl::StrCat(request.model, " is a file: give the folder that holds ", request.first_file()));
  }
  if (!IsModelId(request.model)) {
    return absl::NotFoundError(
        absl::StrCat("'", request.model, "' is neither a folder nor a Hugging Face id such as Qwen/Qwen3-4B"));
  }
  return ResolveId(request);
}

}  // namespace

absl::Status CheckConfig(const std::string& config, const CheckpointRequest& request) {
  const absl::StatusOr<ModelConfig> parsed = ParseModelConfig(config);
  if (!parsed.ok()) return At(request.model, parsed.status());
  const Quantization& own = parsed->quantization;
  const bool agrees =
      request.quantization == own.method || (request.quantization == "fp8" && own.scheme.format == QuantFormat::kFp8);
  if (request.quantization.empty() || agrees) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "--quantization ", request.quantization, ": ", request.model, " is ",
      own.method.empty() ? "not quantised" : "quantised with " + own.method,
      ", and weights are not quantised as they load; serve a release in that format, or leave the flag out"));
}

absl::StatusOr<Checkpoint> ResolveCheckpoint(const CheckpointRequest& request) { return Resolve({request}); }

absl::StatusOr<fs::path> ResolveTokenizer(const CheckpointRequest& request) {
  SFI_ASSIGN_OR_RETURN(const Checkpoint found, Resolve({request, /*only_tokenizer=*/true}));
  return found.directory;
}

}  // namespace sfi
