#include "server/text/jinja/value.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <optional>

namespace sfi::jinja {
namespace {

// 1, 1.0 and true are one key, as in Python.
std::optional<double> NumericKey(const Value& key) {
  if (key.is_none()) return -std::numeric_limits<double>::infinity();
  if (key.is_number() && std::isfinite(key.AsFloat())) return key.AsFloat();
  return std::nullopt;
}

}  // namespace

template <typename T>
Value Value::Holding(Kind kind, T contents) {
  Value value(kind, 0);
  value.contents_ = std::make_shared<const T>(std::move(contents));
  return value;
}

void Value::Include(const Value& part) {
  CheckLimit(part.depth_ + 1, kMaxValueDepth, "levels of nesting in a value");
  depth_ = std::max<uint16_t>(depth_, part.depth_ + 1);
  bytes_ += part.bytes_ + sizeof(Value);
  CheckLimit(bytes_, kMaxValueBytes, "bytes in a value");
}

Value Value::Undefined(std::string name) { return Holding(Kind::kUndefined, std::move(name)); }
Value Value::None() { return {Kind::kNone, 0}; }
Value Value::Bool(bool value) { return {Kind::kBool, value ? 1 : 0}; }
Value Value::Int(int64_t value) { return {Kind::kInt, value}; }
Value Value::Float(double value) { return {Kind::kFloat, std::bit_cast<int64_t>(value)}; }
Value Value::Namespace(Dict* attributes) { return Holding(Kind::kNamespace, attributes); }
Value Value::FromMacro(Macro macro) { return Holding(Kind::kMacro, std::move(macro)); }

Value Value::HugeInt(uint64_t value) {
  Value result = Int(static_cast<int64_t>(value));
  result.variant_ = result.scalar_ < 0;
  return result;
}

Value Value::String(std::string text) {
  const size_t size = text.size();
  CheckStringSize(size);
  Value value = Holding(Kind::kString, std::move(text));
  value.bytes_ = size;
  return value;
}

Value Value::Markup(std::string text) {
  Value value = String(std::move(text));
  value.variant_ = true;
  return value;
}

Value Value::FromList(List items) {
  Value value = Holding(Kind::kList, std::move(items));
  for (const Value& item : value.AsList()) value.Include(item);
  return value;
}

Value Value::Tuple(List items) {
  Value value = FromList(std::move(items));
  value.variant_ = true;
  return value;
}

Value Value::FromDict(Dict entries) {
  Value value = Holding(Kind::kDict, std::move(entries));
  for (const auto& [key, item] : value.AsDict().entries()) {
    value.Include(key);
    value.Include(item);
  }
  return value;
}

Value Value::FromLoop(const Value& list, int64_t index) {
  Value value = Holding(Kind::kLoop, Loop{{list.contents_, &list.AsList()}, index});
  value.Include(list);
  return value;
}

Value Value::Function(const Builtin* builtin, const Value& self) {
  Value value = Holding(Kind::kFunction, std::pair(builtin, self));
  value.Include(self);
  return value;
}

const std::pair<const Builtin*, Value>& Value::AsFunction() const {
  return Contents<std::pair<const Builtin*, Value>>(Kind::kFunction, "a function");
}

int64_t Value::AsInt() const {
  if (!is_integral()) FailExpecting("an integer");
  if (is_huge()) Fail("an integer is too large");
  return scalar_;
}

uint64_t Value::AsHugeInt() const {
  if (!is_huge()) FailExpecting("a large integer");
  return static_cast<uint64_t>(scalar_);
}

double Value::AsFloat() const {
  if (!is_number()) FailExpecting("a number");
  if (kind_ == Kind::kFloat) return std::bit_cast<double>(scalar_);
  return is_huge() ? static_cast<double>(AsHugeInt()) : static_cast<double>(scalar_);
}

bool Value::Truthy() const {
  if (is_number()) return AsFloat() != 0;
  if (is_string() || is_list() || is_dict()) return bytes_ > 0;
  return !is_missing();
}

bool Value::SameAs(const Value& other) const {
  return kind_ == other.kind_ && scalar_ == other.scalar_ && contents_ == other.contents_;
}

const char* Value::TypeName() const {
  constexpr std::array kNames = {"undefined", "none",   "a boolean",   "an integer", "a float", "a string",
                                 "a list",    "a dict", "a namespace", "a loop",     "a macro", "a function"};
  return kNames.at(static_cast<size_t>(kind_));
}

void Value::FailExpecting(const std::string& expected) const {
  if (is_undefined() && contents_) Fail("'" + Contents<std::string>(Kind::kUndefined, "") + "' is undefined");
  Fail("expected " + expected + ", not " + TypeName());
}

const Value* Dict::Find(std::string_view key) const {
  const auto found = strings_.find(key);
  return found == strings_.end() ? nullptr : &entries_[found->second].second;
}

const Value* Dict::Find(const Value& key) const {
  if (key.is_string()) return Find(key.AsString());
  const std::optional<double> number = NumericKey(key);
  const auto found = number ? others_.find(*number) : others_.end();
  return found == others_.end() ? nullptr : &entries_[found->second].second;
}

void Dict::Set(Value key, Value value) {
  size_t index = entries_.size();
  if (key.is_string()) {
    index = strings_.try_emplace(key.AsString(), index).first->second;
  } else if (const std::optional<double> number = NumericKey(key)) {
    index = others_.try_emplace(*number, index).first->second;
  } else {
    key.FailExpecting("a string or a number as a key");
  }
  if (index == entries_.size()) {
    entries_.emplace_back(std::move(key), std::move(value));
  } else {
    entries_[index].second = std::move(value);
  }
}

}  // namespace sfi::jinja
