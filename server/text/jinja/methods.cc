// Python's methods of strings and dicts. Those that change a value are absent, as in transformers' sandbox.
#include <unicode/uchar.h>

#include <algorithm>
#include <array>

#include "server/text/jinja/builtins.h"
#include "server/text/jinja/operators.h"
#include "server/text/jinja/python_strings.h"
#include "server/text/text_util.h"

namespace sfi::jinja {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

template <bool kLeft, bool kRight>
Value Strip(const Call& call) {
  const Value characters = call.Or(0, Value::None());
  const auto drop = [&](int32_t code_point) {
    if (characters.is_none()) return IsSpace(code_point);
    call.runtime.budget.SpendBytes(characters.bytes());
    std::string character;
    AppendCodePoint(code_point, character);
    return FindText(characters.AsString(), character) != kNotFound;
  };
  std::string_view text = call.self.AsString();
  if (kLeft) text = DropLeading(text, drop);
  if (kRight) text = DropTrailing(text, drop);
  return Value::String(text);
}

void AddPart(std::string_view part, List& parts) {
  CheckLimit(parts.size() + 1, kMaxValueBytes / sizeof(Value), "items in a list");
  parts.push_back(Value::String(part));
}

Value Split(const Call& call) {
  const Value separator = call.Or(0, Value::None());
  int64_t splits = call.Or(1, Value::Int(-1)).AsInt();
  if (splits < 0) splits = INT64_MAX;
  std::string_view rest = call.self.AsString();
  List parts;
  if (separator.is_none()) {
    for (rest = StripLeft(rest); !rest.empty() && splits > 0; --splits) {
      const std::string_view after = DropLeading(rest, [](int32_t code_point) { return !IsSpace(code_point); });
      AddPart(rest.substr(0, rest.size() - after.size()), parts);
      rest = StripLeft(after);
    }
    if (!rest.empty()) AddPart(rest, parts);
    return Value::FromList(std::move(parts));
  }
  if (separator.AsString().empty()) Fail("the separator of split is empty");
  for (; splits > 0; --splits) {
    const size_t at = FindText(rest, separator.AsString());
    if (at == kNotFound) break;
    AddPart(rest.substr(0, at), parts);
    rest.remove_prefix(at + separator.bytes());
  }
  AddPart(rest, parts);
  return Value::FromList(std::move(parts));
}

Value Reversed(const Value& value, const Call& call) {
  return Slice(value, Value::None(), Value::None(), Value::Int(-1), call.runtime.budget);
}

Value SplitFromRight(const Call& call) {
  const Value separator = call.Or(0, Value::None());
  const Arguments mirrored{{separator.is_none() ? separator : Reversed(separator, call), call.Or(1, Value::Int(-1))}};
  List parts = Split({call.builtin, Reversed(call.self, call), mirrored, call.runtime}).AsList();
  std::ranges::reverse(parts);
  for (Value& part : parts) part = Reversed(part, call);
  return Value::FromList(std::move(parts));
}

Value SplitLines(const Call& call) {
  const auto within_line = [](int32_t c) {
    return !((c >= '\n' && c <= '\r') || (c >= 0x1C && c <= 0x1E) || c == 0x85 || c == 0x2028 || c == 0x2029);
  };
  List lines;
  for (std::string_view rest = call.self.AsString(); !rest.empty();) {
    const std::string_view after = DropLeading(rest, within_line);
    const size_t ending = after.starts_with("\r\n") ? 2 : OffsetOfCharacter(after, 1);
    AddPart(rest.substr(0, rest.size() - after.size() + (call.Flag(0) ? ending : 0)), lines);
    rest = after.substr(ending);
  }
  return Value::FromList(std::move(lines));
}

Value Replace(const Call& call) {
  const std::string& from = call.Required(0).AsString();
  const std::string& to = call.Required(1).AsString();
  int64_t left = call.Or(2, Value::Int(-1)).AsInt();
  if (left < 0) left = INT64_MAX;
  std::string_view rest = call.self.AsString();
  std::string out;
  for (; left > 0; --left) {
    const size_t at = FindText(rest, from);
    if (at == kNotFound) break;
    CheckStringSize(out.append(rest.substr(0, at)).append(to).size());
    rest.remove_prefix(at + from.size());
    if (!from.empty()) continue;
    // The empty string is found once before each character, and at the end.
    if (rest.empty()) break;
    const size_t character = OffsetOfCharacter(rest, 1);
    out += rest.substr(0, character);
    rest.remove_prefix(character);
  }
  return Value::String(std::move(out += rest));
}

template <bool kAtStart>
Value HasAffix(const Call& call) {
  const std::string& text = call.self.AsString();
  const auto matches = [&](const Value& affix) {
    return kAtStart ? text.starts_with(affix.AsString()) : text.ends_with(affix.AsString());
  };
  const Value& affixes = call.Required(0);
  call.runtime.budget.SpendBytes(affixes.bytes());
  return Value::Bool(affixes.is_tuple() ? std::ranges::any_of(affixes.AsList(), matches) : matches(affixes));
}

template <bool kAtStart>
Value RemoveAffix(const Call& call) {
  const size_t length = HasAffix<kAtStart>(call).Truthy() ? call.Required(0).AsString().size() : 0;
  return Value::String(call.self.AsString().substr(kAtStart ? length : 0, call.self.bytes() - length));
}

Value Find(const Call& call) {
  const std::string_view text = call.self.AsString();
  const size_t at = FindText(text, call.Required(0).AsString());
  return Value::Int(at == kNotFound ? -1 : CountCharacters(text.substr(0, at)));
}

Value Count(const Call& call) {
  const std::string& text = call.self.AsString();
  const std::string& part = call.Required(0).AsString();
  if (part.empty()) return Value::Int(CountCharacters(text) + 1);
  int64_t count = 0;
  for (size_t at = FindText(text, part); at != kNotFound; at = FindText(text, part, at + part.size())) ++count;
  return Value::Int(count);
}

// A character whose capital is several letters keeps only the first of them a capital: ß gives Ss.
std::string TitleCase(int32_t code_point) {
  std::string character;
  AppendCodePoint(u_totitle(code_point), character);
  const std::string upper = Upper(character);
  const size_t first = OffsetOfCharacter(upper, 1);
  return first == upper.size() ? character : upper.substr(0, first) + Lower(upper.substr(first));
}

Value Capitalize(const Call& call) {
  const std::string_view text = call.self.AsString();
  if (text.empty()) return call.self;
  size_t offset = 0;
  const std::string first = TitleCase(NextCodePoint(text, offset));
  return Value::String(first + Lower(text.substr(offset)));
}

Value Title(const Call& call) {
  const std::string& text = call.self.AsString();
  std::string out;
  bool in_word = false;
  for (size_t offset = 0; offset < text.size();) {
    const int32_t code_point = NextCodePoint(text, offset);
    if (in_word) {
      AppendCodePoint(u_tolower(code_point), out);
    } else {
      out += TitleCase(code_point);
    }
    in_word = u_hasBinaryProperty(code_point, UCHAR_CASED) != 0;
  }
  return Value::String(std::move(out));
}

Value Join(const Call& call) {
  const Value items = Iterate(call.Required(0), call.runtime.budget);
  SpendOn(items, call.runtime.budget);
  std::string out;
  for (const Value& item : items.AsList()) {
    if (&item != items.AsList().data()) out += call.self.AsString();
    CheckStringSize((out += item.AsString()).size());
  }
  return Value::String(std::move(out));
}

template <bool kKeys, bool kValues>
Value DictView(const Call& call) {
  List items;
  for (const auto& [key, value] : call.self.AsDict().entries()) {
    items.push_back(kKeys && kValues ? Value::Tuple({key, value}) : (kKeys ? key : value));
  }
  return Value::FromList(std::move(items));
}

Value Get(const Call& call) {
  const Value* found = call.self.AsDict().Find(call.Required(0));
  return found != nullptr ? *found : call.Or(1, Value::None());
}

constexpr auto kStringMethods = std::to_array<Builtin>({
    {"capitalize", "", Capitalize},
    {"count", "sub", Count},
    {"endswith", "suffix", HasAffix<false>},
    {"find", "sub", Find},
    {"join", "iterable", Join},
    {"lower", "", [](const Call& call) { return Value::String(Lower(call.self.AsString())); }},
    {"lstrip", "chars", Strip<true, false>},
    {"removeprefix", "prefix", RemoveAffix<true>},
    {"removesuffix", "suffix", RemoveAffix<false>},
    {"replace", "old new count", Replace},
    {"rsplit", "sep maxsplit", SplitFromRight},
    {"rstrip", "chars", Strip<false, true>},
    {"split", "sep maxsplit", Split},
    {"splitlines", "keepends", SplitLines},
    {"startswith", "prefix", HasAffix<true>},
    {"strip", "chars", Strip<true, true>},
    {"title", "", Title},
    {"upper", "", [](const Call& call) { return Value::String(Upper(call.self.AsString())); }},
});

constexpr auto kDictMethods = std::to_array<Builtin>({
    {"get", "key default", Get},
    {"items", "", DictView<true, true>},
    {"keys", "", DictView<true, false>},
    {"values", "", DictView<false, true>},
});

}  // namespace

const Builtin* FindMethod(Value::Kind kind, std::string_view name) {
  if (kind == Value::Kind::kString) return FindIn(kStringMethods, name);
  return kind == Value::Kind::kDict ? FindIn(kDictMethods, name) : nullptr;
}

}  // namespace sfi::jinja
