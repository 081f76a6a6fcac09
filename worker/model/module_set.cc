#include "worker/model/module_set.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <memory>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/check.h"

namespace sfi {

absl::StatusOr<ModuleSet> ModuleSet::Of(const std::vector<std::string>& entries) {
  ModuleSet set;
  for (const std::string& entry : entries) {
    if (!entry.starts_with(kPatternMark)) {
      set.names_.emplace(absl::StripSuffix(entry, "."));
      continue;
    }
    // A pattern that needs more steps than this for a name does not match it.
    const std::string pattern = "(*LIMIT_MATCH=10000)" + entry.substr(std::string_view(kPatternMark).size());
    int error = 0;
    PCRE2_SIZE offset = 0;
    const std::shared_ptr<pcre2_code> code(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                                                         PCRE2_ANCHORED, &error, &offset, nullptr),
                                           pcre2_code_free);
    if (code == nullptr) return absl::InvalidArgumentError(absl::StrCat(entry, " is not a valid regular expression"));
    const std::shared_ptr<pcre2_match_data> match(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
    SFI_CHECK(match != nullptr);
    set.patterns_.emplace_back([code, match](std::string_view name) {
      return pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(name.data()), name.size(), 0, 0, match.get(),
                         nullptr) >= 0;
    });
  }
  return set;
}

bool ModuleSet::Contains(std::string_view module) const {
  const auto part_end = [module](size_t from) { return std::min(module.find('.', from), module.size()); };
  for (size_t begin = 0; !names_.empty() && begin < module.size(); begin = part_end(begin) + 1) {
    for (size_t end = begin; end < module.size();) {
      end = part_end(end + 1);
      if (names_.contains(module.substr(begin, end - begin))) return true;
    }
  }
  return std::ranges::any_of(patterns_, [module](const auto& matches) { return matches(module); });
}

}  // namespace sfi
