#include "server/cli/policies.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/status_context.h"
#include "base/status_macros.h"
#include "server/cli/option.h"
#include "server/cli/values.h"

namespace sfi {
namespace {

// Far beyond any context, and small enough that the sums in Policy cannot overflow.
constexpr int32_t kMaxTokens = 1 << 24;
constexpr int32_t kMaxLayerCap = 16;
constexpr double kMaxWeight = 100;

absl::StatusOr<int32_t> ParseGap(const std::string& text, int32_t least) {
  if (text == "never") return kNever;
  absl::StatusOr<int32_t> gap = ParseCount(text, least, kMaxTokens);
  return gap.ok() ? gap : absl::InvalidArgumentError(absl::StrCat(gap.status().message(), " ('never' is allowed too)"));
}

absl::StatusOr<Allocation> ParseAllocation(const std::string& text) {
  const auto* name = std::ranges::find(kAllocationNames, text);
  if (name != std::end(kAllocationNames)) return static_cast<Allocation>(name - std::begin(kAllocationNames));
  return UnknownName("allocation", text, {std::begin(kAllocationNames), std::end(kAllocationNames)});
}

struct Field {
  const char* key;
  absl::Status (*set)(const std::string& text, Policy& policy);
};

using Text = const std::string&;

constexpr Field kFields[] = {
    {"sink", [](Text text, Policy& policy) { return Store(ParseCount(text, 0, kMaxTokens), policy.sink); }},
    {"selected", [](Text text, Policy& policy) { return Store(ParseCount(text, 0, kMaxTokens), policy.selected); }},
    {"recent",
     [](Text text, Policy& policy) { return Store(ParseCount(text, kPromptQueries, kMaxTokens), policy.recent); }},
    {"echo_pages",
     [](Text text, Policy& policy) { return Store(ParseInteger(text, 0, kMaxEchoPages), policy.echo_pages); }},
    {"trail", [](Text text, Policy& policy) { return Store(ParseBool(text), policy.trail); }},
    {"anchored", [](Text text, Policy& policy) { return Store(ParseBool(text), policy.anchored); }},
    {"summary", [](Text text, Policy& policy) { return Store(ParseBool(text), policy.summary); }},
    {"min_gap", [](Text text, Policy& policy) { return Store(ParseGap(text, 0), policy.min_gap); }},
    {"max_gap", [](Text text, Policy& policy) { return Store(ParseGap(text, 1), policy.max_gap); }},
    {"prior_clip", [](Text text, Policy& policy) { return Store(ParseNumber(text, 0, 1), policy.prior_clip); }},
    {"nms", [](Text text, Policy& policy) { return Store(ParseNumber(text, 0, kMaxWeight), policy.nms); }},
    {"reach", [](Text text, Policy& policy) { return Store(ParseInteger(text, 0, kMaxReach), policy.reach); }},
    {"exclusivity",
     [](Text text, Policy& policy) { return Store(ParseNumber(text, 0, kMaxWeight), policy.exclusivity); }},
    {"memory", [](Text text, Policy& policy) { return Store(ParseNumber(text, 0, 1), policy.memory); }},
    {"allocation", [](Text text, Policy& policy) { return Store(ParseAllocation(text), policy.allocation); }},
    {"layer_cap",
     [](Text text, Policy& policy) { return Store(ParseInteger(text, 1, kMaxLayerCap), policy.layer_cap); }},
    {"max_drafts",
     [](Text text, Policy& policy) { return Store(ParseInteger(text, 0, kMaxDrafts), policy.max_drafts); }},
    {"always_draft", [](Text text, Policy& policy) { return Store(ParseBool(text), policy.always_draft); }},
    {"prefill_share", [](Text text, Policy& policy) { return Store(ParseNumber(text, 0, 1), policy.prefill_share); }},
    {"prefill_floor",
     [](Text text, Policy& policy) { return Store(ParseCount(text, 0, kMaxTokens), policy.prefill_floor); }},
    {"prefill_tail",
     [](Text text, Policy& policy) {
       return Store(ParseCount(text, kPromptQueries, kMaxTokens), policy.prefill_tail);
     }},
};

std::string TextOf(const nlohmann::json& value) { return value.is_string() ? value.get<std::string>() : value.dump(); }

absl::Status SetFields(const nlohmann::json& definition, Policy& policy) {
  std::set<std::string> seen;
  for (const auto& entry : definition.items()) {
    const std::string key = absl::StrReplaceAll(entry.key(), {{"-", "_"}});
    if (key == "base") continue;
    const Field* field = std::ranges::find(kFields, key, &Field::key);
    if (field == std::end(kFields)) {
      std::vector<std::string> known = {"base"};
      for (const Field& other : kFields) known.emplace_back(other.key);
      return UnknownName("key", entry.key(), known);
    }
    if (!seen.insert(key).second) return absl::InvalidArgumentError("'" + key + "' is given twice");
    if (!policy.sparse && !key.starts_with("prefill_")) {
      return absl::InvalidArgumentError(key + " has no meaning for a dense base");
    }
    SFI_RETURN_IF_ERROR(At(key, field->set(TextOf(entry.value()), policy)));
  }
  if (policy.Verifies() && (seen.contains("min_gap") || seen.contains("max_gap"))) {
    return absl::InvalidArgumentError("min_gap and max_gap have no meaning with max_drafts above 0");
  }
  if (!policy.Verifies() && seen.contains("always_draft")) {
    return absl::InvalidArgumentError("always_draft has no meaning unless max_drafts is above 0");
  }
  if (policy.allocation != Allocation::kAdaptive && seen.contains("layer_cap")) {
    return absl::InvalidArgumentError("layer_cap has no meaning unless allocation is adaptive");
  }
  if (policy.MostSelectedInALayer() > kMaxTokens) {
    return absl::InvalidArgumentError(absl::StrCat("with this allocation a layer could select ",
                                                   policy.MostSelectedInALayer(), " tokens, and ", kMaxTokens,
                                                   " is the most"));
  }
  if (!policy.PrefillsSparsely() && (seen.contains("prefill_floor") || seen.contains("prefill_tail"))) {
    return absl::InvalidArgumentError("prefill_floor and prefill_tail have no meaning unless prefill_share is below 1");
  }
  return absl::OkStatus();
}

// Names become metric labels, and are typed into requests.
absl::Status CheckNewName(const std::string& name, const NamedPolicies& built_in) {
  if (built_in.contains(name)) {
    return absl::InvalidArgumentError("the name is reserved: choose another");
  }
  const auto allowed = [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("_-.", c); };
  if (!name.empty() && name.size() <= 64 && std::ranges::all_of(name, allowed)) return absl::OkStatus();
  return absl::InvalidArgumentError("a name is 1 to 64 letters, digits, '_', '-' and '.'");
}

// Defines `name`, after its base if that is defined further on. `begun` holds the names that have been started.
absl::Status Define(const std::string& name, const nlohmann::json& definitions, std::set<std::string>& begun,
                    NamedPolicies& policies) {
  if (policies.contains(name)) return absl::OkStatus();
  if (!begun.insert(name).second) return At(name, absl::InvalidArgumentError("it is its own base, directly or not"));
  const nlohmann::json& definition = definitions.at(name);
  if (!definition.is_object()) {
    return At(name, absl::InvalidArgumentError("expected a mapping, such as {base: fast, selected: 256}"));
  }
  const std::string base = definition.contains("base") ? TextOf(definition.at("base")) : "fast";
  if (definitions.contains(base)) SFI_RETURN_IF_ERROR(Define(base, definitions, begun, policies));

  absl::StatusOr<Policy> policy = FindPolicy(policies, base);
  if (!policy.ok()) return At(name + ": base", policy.status());
  SFI_RETURN_IF_ERROR(At(name, SetFields(definition, *policy)));
  policies.emplace(name, *policy);
  return absl::OkStatus();
}

}  // namespace

absl::Status AddPolicies(const std::string& json, NamedPolicies& policies) {
  const nlohmann::json definitions = nlohmann::json::parse(json, nullptr, /*allow_exceptions=*/false);
  if (!definitions.is_object()) return absl::InvalidArgumentError("expected a mapping from names to policies");
  for (const auto& entry : definitions.items()) {
    SFI_RETURN_IF_ERROR(At(entry.key(), CheckNewName(entry.key(), policies)));
  }
  std::set<std::string> begun;
  for (const auto& entry : definitions.items()) SFI_RETURN_IF_ERROR(Define(entry.key(), definitions, begun, policies));
  return absl::OkStatus();
}

absl::StatusOr<Policy> FindPolicy(const NamedPolicies& policies, const std::string& name) {
  if (const auto found = policies.find(name); found != policies.end()) return found->second;
  std::vector<std::string> names;
  for (const auto& entry : policies) names.push_back(entry.first);
  return absl::InvalidArgumentError(
      absl::StrCat("there is no policy '", name, "'; there are ", absl::StrJoin(names, ", ")));
}

}  // namespace sfi
