// The filters that follow `|`. Where Jinja's give a generator, these give a list.
#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "server/text/jinja/builtins.h"
#include "server/text/jinja/format.h"
#include "server/text/jinja/operators.h"
#include "server/text/jinja/python_strings.h"
#include "server/text/text_util.h"

namespace sfi::jinja {
namespace {

Value AsText(const Value& value) { return value.is_string() ? value : Value::String(ToText(value)); }

Value CallMethod(const Value& self, std::string_view name, List arguments, const Call& call) {
  const Builtin* method = FindMethod(self.kind(), name);
  if (method == nullptr) self.FailExpecting("a value with " + std::string(name));
  return Invoke(*method, self, {std::move(arguments)}, call.runtime);
}

// A filter that is the string method of the same name.
Value StringMethod(const Call& call) { return CallMethod(AsText(call.self), call.builtin.name, {}, call); }

Value Trim(const Call& call) { return CallMethod(AsText(call.self), "strip", {call.Or(0, Value::None())}, call); }

Value Replace(const Call& call) {
  const Value count = call.Or(2, Value::None());
  List arguments = {AsText(call.Required(0)), AsText(call.Required(1)), count.is_none() ? Value::Int(-1) : count};
  return CallMethod(AsText(call.self), "replace", std::move(arguments), call);
}

Value Title(const Call& call) {
  const auto separates = [](int32_t c) {
    return IsSpace(c) || c == '-' || c == '(' || c == '{' || c == '[' || c == '<';
  };
  const std::string text = ToText(call.self);
  std::string out;
  for (std::string_view rest = text; !rest.empty();) {
    const std::string_view after = DropLeading(DropLeading(rest, std::not_fn(separates)), separates);
    const std::string_view word = rest.substr(0, rest.size() - after.size());
    const size_t first = OffsetOfCharacter(word, 1);
    out += Upper(word.substr(0, first)) + Lower(word.substr(first));
    rest = after;
  }
  return Value::String(std::move(out));
}

// A string, or so many spaces.
std::string Indentation(const Value& width, const Call& call) {
  return ToText(width.is_string() ? width : Apply(Operator::kMultiply, Value::String(" "), width, call.runtime.budget));
}

Value Indent(const Call& call) {
  const std::string indentation = Indentation(call.Or(0, Value::Int(4)), call);
  const Value lines = CallMethod(Value::String(call.self.AsString() + "\n"), "splitlines", {}, call);
  std::string out;
  for (const Value& line : lines.AsList()) {
    const bool first = &line == lines.AsList().data();
    if (!first) out += '\n';
    if (first ? call.Flag(1) : (line.Truthy() || call.Flag(2))) out += indentation;
    CheckStringSize((out += line.AsString()).size());
  }
  return Value::String(std::move(out));
}

// transformers' version: json.dumps, with no escaping for HTML.
Value Json(const Call& call) {
  JsonStyle style{.ensure_ascii = call.Flag(0), .sort_keys = call.Flag(3)};
  if (const Value indent = call.Or(1, Value::None()); !indent.is_none()) {
    style.indent = Indentation(indent, call);
    style.item_separator = ",";
  }
  if (const Value separators = call.Or(2, Value::None()); !separators.is_none()) {
    if (separators.AsList().size() != 2) Fail("tojson takes two separators");
    style.item_separator = separators.AsList()[0].AsString();
    style.key_separator = separators.AsList()[1].AsString();
  }
  return Value::String(ToJson(call.self, style));
}

Value Float(const Call& call) {
  if (call.self.is_number() || call.self.is_undefined()) return Value::Float(call.self.AsFloat());
  double number = 0;
  if (call.self.is_string() && absl::SimpleAtod(call.self.AsString(), &number)) return Value::Float(number);
  return call.Or(0, Value::Float(0));
}

Value Int(const Call& call) {
  if (call.self.is_integral()) return Value::Int(call.self.AsInt());
  int64_t whole = 0;
  if (call.self.is_string() && absl::SimpleAtoi(call.self.AsString(), &whole)) return Value::Int(whole);
  const Value number = Float({call.builtin, call.self, {{Value::None()}}, call.runtime});
  if (number.is_none() || std::isnan(number.AsFloat())) return call.Or(0, Value::Int(0));
  if (std::abs(number.AsFloat()) >= 0x1p63) Fail("an integer is too large");
  return Value::Int(static_cast<int64_t>(number.AsFloat()));
}

Value Abs(const Call& call) {
  return Apply(Operator::kMultiply, call.self, Value::Int(call.self.AsFloat() < 0 ? -1 : 1), call.runtime.budget);
}

Value Default(const Call& call) {
  const bool replace = call.self.is_undefined() || (call.Flag(1) && !call.self.Truthy());
  return replace ? call.Or(0, Value::String("")) : call.self;
}

// What a path such as "function.name" leads to; with none, the item itself.
Value Follow(Value item, const Value& path) {
  if (!path.is_string()) return path.is_missing() ? item : GetItem(item, path);
  const std::vector<std::string> parts = absl::StrSplit(path.AsString(), '.');
  for (const std::string& part : parts) {
    int64_t index = 0;
    item = GetItem(item, absl::SimpleAtoi(part, &index) ? Value::Int(index) : Value::String(part));
  }
  return item;
}

// Each of `items` after what it is compared by.
std::vector<Dict::Entry> WithKeys(const Value& items, bool case_sensitive, const Value& path, const Call& call) {
  std::vector<Dict::Entry> keyed;
  for (const Value& item : items.AsList()) {
    const Value key = Follow(item, path);
    call.runtime.budget.SpendBytes(key.bytes());
    keyed.emplace_back(key.is_string() && !case_sensitive ? Value::String(Lower(key.AsString())) : key, item);
  }
  return keyed;
}

Value Sorted(std::vector<Dict::Entry> keyed, bool reverse) {
  std::ranges::stable_sort(keyed, [&](const Dict::Entry& a, const Dict::Entry& b) {
    return reverse ? Less(b.first, a.first) : Less(a.first, b.first);
  });
  List items;
  for (Dict::Entry& entry : keyed) items.push_back(std::move(entry.second));
  return Value::FromList(std::move(items));
}

Value Sort(const Call& call) {
  return Sorted(WithKeys(call.Items(), call.Flag(1), call.Or(2, {}), call), call.Flag(0));
}

Value DictSort(const Call& call) {
  const Value position = Value::Int(ToText(call.Or(1, {})) == "value" ? 1 : 0);
  return Sorted(WithKeys(CallMethod(call.self, "items", {}, call), call.Flag(0), position, call), call.Flag(2));
}

template <bool kLargest>
Value Extreme(const Call& call) {
  return GetItem(Sorted(WithKeys(call.Items(), call.Flag(0), call.Or(1, {}), call), kLargest), Value::Int(0));
}

Value Unique(const Call& call) {
  Dict seen;
  List items;
  for (const auto& [key, item] : WithKeys(call.Items(), call.Flag(0), call.Or(1, {}), call)) {
    if (seen.Find(key) == nullptr) items.push_back(item);
    seen.Set(key, {});
  }
  return Value::FromList(std::move(items));
}

Value Join(const Call& call) {
  List texts = call.Items().AsList();
  for (Value& item : texts) item = AsText(Follow(item, call.Or(1, {})));
  return CallMethod(AsText(call.Or(0, {})), "join", {Value::FromList(std::move(texts))}, call);
}

Value Sum(const Call& call) {
  const Value items = call.Items();
  Value total = call.Or(1, Value::Int(0));
  for (const Value& item : items.AsList()) {
    total = Apply(Operator::kAdd, total, Follow(item, call.Or(0, {})), call.runtime.budget);
  }
  return total;
}

template <int kIndex>
Value ItemAt(const Call& call) {
  return GetItem(Iterate(call.self, call.runtime.budget), Value::Int(kIndex));
}

Value Reverse(const Call& call) {
  const Value sequence = call.self.is_string() ? call.self : call.Items();
  return Slice(sequence, Value::None(), Value::None(), Value::Int(-1), call.runtime.budget);
}

// The arguments that a filter passes on to the filter or test that it names at `index`.
Arguments ArgumentsAfter(size_t index, const Call& call) {
  const List& positional = call.arguments.positional;
  return {{positional.begin() + static_cast<ptrdiff_t>(index) + 1, positional.end()}, call.arguments.named};
}

Value Map(const Call& call) {
  List items = call.self.Truthy() ? call.Items().AsList() : List();
  if (call.arguments.positional.empty()) {
    constexpr Builtin kByAttribute{"map", "attribute default", nullptr};
    CheckArguments(kByAttribute, call.arguments);
    const Call named{kByAttribute, call.self, call.arguments, call.runtime};
    for (Value& item : items) {
      item = Follow(item, named.Required(0));
      if (item.is_undefined() && !named.Or(1, {}).is_missing()) item = named.Required(1);
    }
  } else {
    const Builtin& filter = RequireFilter(call.Required(0).AsString());
    const Arguments arguments = ArgumentsAfter(0, call);
    for (Value& item : items) item = Invoke(filter, item, arguments, call.runtime);
  }
  return Value::FromList(std::move(items));
}

template <bool kKeep, bool kByAttribute>
Value Select(const Call& call) {
  constexpr size_t kTestIndex = kByAttribute ? 1 : 0;
  const Value path = kByAttribute ? call.Required(0) : Value();
  const Value* name = call.Find(kTestIndex);
  const Builtin* test = name != nullptr ? &RequireTest(name->AsString()) : nullptr;
  const Arguments arguments = test != nullptr ? ArgumentsAfter(kTestIndex, call) : Arguments();
  List items = call.self.Truthy() ? call.Items().AsList() : List();
  std::erase_if(items, [&](const Value& item) {
    const Value subject = Follow(item, path);
    return (test != nullptr ? Invoke(*test, subject, arguments, call.runtime) : subject).Truthy() != kKeep;
  });
  return Value::FromList(std::move(items));
}

Value Items(const Call& call) {
  return call.self.is_undefined() ? Value::FromList({}) : CallMethod(call.self, "items", {}, call);
}

Value Count(const Call& call) { return Value::Int(Length(call.self)); }
Value Escaped(const Call& call) { return Value::Markup(Escape(call.self)); }

constexpr auto kFilters = std::to_array<Builtin>({
    {"abs", "", Abs},
    {"capitalize", "", StringMethod},
    {"count", "", Count},
    {"d", "default_value boolean", Default},
    {"default", "default_value boolean", Default},
    {"dictsort", "case_sensitive by reverse", DictSort},
    {"e", "", Escaped},
    {"escape", "", Escaped},
    {"first", "", ItemAt<0>},
    {"float", "default", Float},
    {"indent", "width first blank", Indent},
    {"int", "default", Int},
    {"items", "", Items},
    {"join", "d attribute", Join},
    {"last", "", ItemAt<-1>},
    {"length", "", Count},
    {"list", "", [](const Call& call) { return Value::FromList(call.Items().AsList()); }},
    {"lower", "", StringMethod},
    {"map", "*", Map},
    {"max", "case_sensitive attribute", Extreme<true>},
    {"min", "case_sensitive attribute", Extreme<false>},
    {"reject", "*", Select<false, false>},
    {"rejectattr", "*", Select<false, true>},
    {"replace", "old new count", Replace},
    {"reverse", "", Reverse},
    {"safe", "", [](const Call& call) { return Value::Markup(ToText(call.self)); }},
    {"select", "*", Select<true, false>},
    {"selectattr", "*", Select<true, true>},
    {"sort", "reverse case_sensitive attribute", Sort},
    {"string", "", [](const Call& call) { return AsText(call.self); }},
    {"sum", "attribute start", Sum},
    {"title", "", Title},
    {"tojson", "ensure_ascii indent separators sort_keys", Json},
    {"trim", "chars", Trim},
    {"unique", "case_sensitive attribute", Unique},
    {"upper", "", StringMethod},
});

}  // namespace

const Builtin* FindFilter(std::string_view name) { return FindIn(kFilters, name); }

}  // namespace sfi::jinja
