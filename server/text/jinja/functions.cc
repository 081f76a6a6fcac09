// The global functions: Jinja's, and the two that transformers adds.
#include <array>
#include <ctime>

#include "server/text/jinja/builtins.h"
#include "server/text/jinja/format.h"
#include "server/text/utf8.h"

namespace sfi::jinja {
namespace {

Dict DictFromArguments(const Call& call) {
  Dict entries;
  for (const Value& source : call.arguments.positional) {
    if (source.is_dict()) {
      entries = source.AsDict();
      continue;
    }
    for (const Value& pair : source.AsList()) {
      if (pair.AsList().size() != 2) Fail("a dict is made from pairs");
      entries.Set(pair.AsList()[0], pair.AsList()[1]);
    }
  }
  for (const auto& [name, value] : call.arguments.named) entries.Set(name, value);
  return entries;
}

Value MakeNamespace(const Call& call) {
  Dict& attributes = call.runtime.namespaces.emplace_back(DictFromArguments(call));
  // It lives to the end of the rendering, so its memory is paid for.
  call.runtime.budget.Spend(4 * (attributes.entries().size() + 1));
  return Value::Namespace(&attributes);
}

Value Range(const Call& call) {
  const bool has_start = call.Find(1) != nullptr;
  const int64_t stop = call.Required(has_start ? 1 : 0).AsInt();
  const int64_t step = call.Or(2, Value::Int(1)).AsInt();
  if (step == 0) Fail("a range's step cannot be zero");
  List items;
  for (int64_t i = has_start ? call.Required(0).AsInt() : 0; step > 0 ? i < stop : i > stop;) {
    items.push_back(Value::Int(i));
    CheckLimit(items.size(), kMaxRangeLength, "items in a range");
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return Value::FromList(std::move(items));
}

Value RaiseException(const Call& call) { throw Error(ToText(call.Required(0)), Error::Cause::kRaised); }

Value StrftimeNow(const Call& call) {
  const std::string& format = call.Required(0).AsString();
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 1024> text{};
  const size_t length = std::strftime(text.data(), text.size(), format.c_str(), &local);
  if (length == 0 && !format.empty()) Fail("the format of strftime_now gives too long a text, or none");
  return Value::String(ReplaceInvalidUtf8({text.data(), length}));
}

constexpr auto kFunctions = std::to_array<Builtin>({
    {"dict", "*", [](const Call& call) { return Value::FromDict(DictFromArguments(call)); }},
    {"namespace", "*", MakeNamespace},
    {"raise_exception", "message", RaiseException},
    {"range", "start stop step", Range},
    {"strftime_now", "format", StrftimeNow},
});

}  // namespace

const Builtin* FindFunction(std::string_view name) { return FindIn(kFunctions, name); }

}  // namespace sfi::jinja
