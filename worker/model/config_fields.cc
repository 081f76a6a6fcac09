#include "worker/model/config_fields.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <nlohmann/json.hpp>

namespace sfi {

using Json = nlohmann::json;

template <typename T, typename Test>
absl::StatusOr<std::vector<T>> ConfigFields::List(const char* key, Test is_item, const char* items) const {
  const Json* value = Find(key);
  if (value == nullptr) return std::vector<T>();
  if (!value->is_array() || !std::all_of(value->begin(), value->end(), std::mem_fn(is_item))) {
    return RefuseConfig(prefix_, key, " must be a list of ", items);
  }
  return value->get<std::vector<T>>();
}

template <typename T>
absl::StatusOr<T> ConfigFields::OrMissing(const char* key, std::optional<T> fallback) const {
  if (fallback) return *fallback;
  return RefuseConfig(prefix_, key, " is missing; set it with --hf-overrides");
}

const Json* ConfigFields::Find(const char* key) const {
  if (object_ == nullptr) return nullptr;
  const auto found = object_->find(key);
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

bool ConfigFields::empty() const { return object_ == nullptr || object_->empty(); }

absl::StatusOr<ConfigFields> ConfigFields::Object(const char* key) const {
  const Json* value = Find(key);
  if (value != nullptr && !value->is_object()) return RefuseConfig(prefix_, key, " must be an object");
  return ConfigFields(value, absl::StrCat(prefix_, key, "."));
}

absl::StatusOr<std::vector<int64_t>> ConfigFields::Integers(const char* key) const {
  return List<int64_t>(key, &Json::is_number_integer, "whole numbers");
}

absl::StatusOr<std::vector<std::string>> ConfigFields::Strings(const char* key) const {
  return List<std::string>(key, &Json::is_string, "strings");
}

absl::StatusOr<double> ConfigFields::Positive(const char* key, std::optional<double> fallback) const {
  const Json* value = Find(key);
  if (value == nullptr) return OrMissing(key, fallback);
  if (!value->is_number() || !std::isnormal(value->get<float>()) || value->get<double>() < 0) {
    return RefuseConfig(prefix_, key, " must be a positive number");
  }
  return value->get<double>();
}

absl::StatusOr<int32_t> ConfigFields::Size(const char* key, int32_t largest, std::optional<int32_t> fallback) const {
  const Json* value = Find(key);
  if (value == nullptr) return OrMissing(key, fallback);
  const double number = value->is_number() ? value->get<double>() : 0;
  if (number < 1 || number > largest || number != std::floor(number)) {
    return RefuseConfig(prefix_, key, " must be a whole number from 1 to ", largest);
  }
  return static_cast<int32_t>(number);
}

absl::StatusOr<int32_t> ConfigFields::Count(const char* key, int32_t largest, int32_t fallback) const {
  if (Number(key, 1).value_or(1) == 0) return 0;
  const absl::StatusOr<int32_t> size = Size(key, largest, fallback);
  return size.ok() ? size : RefuseConfig(prefix_, key, " must be a whole number from 0 to ", largest);
}

absl::StatusOr<double> ConfigFields::Number(const char* key, double fallback) const {
  const Json* value = Find(key);
  if (value == nullptr) return fallback;
  if (!value->is_number()) return RefuseConfig(prefix_, key, " must be a number");
  return value->get<double>();
}

absl::StatusOr<bool> ConfigFields::Flag(const char* key, bool fallback) const {
  const Json* value = Find(key);
  if (value == nullptr) return fallback;
  if (!value->is_boolean()) return RefuseConfig(prefix_, key, " must be true or false");
  return value->get<bool>();
}

absl::StatusOr<std::string> ConfigFields::Text(const char* key, const std::string& fallback) const {
  const Json* value = Find(key);
  if (value == nullptr) return fallback;
  if (!value->is_string()) return RefuseConfig(prefix_, key, " must be a string");
  return value->get<std::string>();
}

}  // namespace sfi
