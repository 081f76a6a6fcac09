#include "server/schema/schema_grammar.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "server/parse/gemma_notation.h"
#include "server/parse/json_input.h"
#include "server/schema/branches.h"
#include "server/schema/formats.h"
#include "server/schema/member_rules.h"
#include "server/schema/numbers.h"
#include "server/schema/validator.h"

namespace sfi::schema {
namespace {

constexpr int kMaxWhitespace = 24;  // in one gap of JSON, or a model could pad for ever
constexpr int kMaxValueDepth = 64;
constexpr long double kMaxCount = 1 << 24;  // no output is as long
constexpr size_t kMaxKeyPatterns = 4;       // each doubles the kinds of key

Counts CountsOf(const Branch& branch, const char* least, const char* most) {
  Counts counts;
  for (const Json* value : ValuesOf(branch, least)) {
    counts.least = std::max(counts.least, static_cast<int64_t>(std::min(NumberOf(*value), kMaxCount)));
  }
  for (const Json* value : ValuesOf(branch, most)) {
    if (NumberOf(*value) < kMaxCount) counts.most = std::min(counts.most, static_cast<int64_t>(NumberOf(*value)));
  }
  return counts;
}

Types TypesOf(const Branch& branch) {
  Types types = kAnyType;
  for (const Json* type : ValuesOf(branch, "type")) types &= TypesNamed(*type);
  return types;
}

// The values that a `const` or an `enum` leaves, if the schema has one.
std::optional<Schemas> OptionsOf(const Json& schema) {
  if (schema.contains("const")) return Schemas{&schema["const"]};
  if (Member(schema, "enum").is_null()) return std::nullopt;
  Schemas options;
  for (const Json& option : schema["enum"]) options.push_back(&option);
  return options;
}

std::optional<Schemas> OptionsOf(const Branch& branch) {
  for (const Branch::Part& part : branch.parts) {
    if (std::optional<Schemas> options = OptionsOf(*part.schema)) return options;
  }
  return std::nullopt;
}

Decimal DecimalOf(const Json& number) {
  const long double value = NumberOf(number);
  if (!number.is_number_float()) return {value, absl::StrFormat("%.0Lf", std::abs(value))};
  std::array<char, 400> digits{};  // the longest double
  char* end = std::to_chars(digits.begin(), digits.end(), std::abs(number.get<double>()), std::chars_format::fixed).ptr;
  return {value, {digits.begin(), end}};
}

std::string Dump(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

// As Jinja's dictsort does for ASCII. Gemma's templates show properties and write arguments in that order.
void SortKeys(std::vector<std::string>& keys) {
  std::ranges::stable_sort(keys, {}, [](const std::string& key) { return absl::AsciiStrToLower(key); });
}

const Dfa& GemmaBareKeys() {
  static const Dfa keys = BuiltInDfa(kGemmaBareKeys);
  return keys;
}

}  // namespace

// Writes the rules of one schema.
class SchemaGrammar::Writer {
 public:
  Writer(SchemaGrammar& grammar, const Schema& schema, Layout layout)
      : grammar_(grammar),
        rules_(grammar.rules_),
        budget_(grammar.budget_),
        is_gemma_(layout == Layout::kGemmaArguments || layout == Layout::kGemmaValue),
        inner_layout_(is_gemma_ ? Layout::kGemmaValue : Layout::kJson),
        gap_(is_gemma_ ? kNothing : grammar.gap_),
        schema_(schema),
        brancher_(schema, budget_),
        validator_(schema, budget_) {}

  // The values that fit all these schemas.
  std::string Value(Schemas schemas, Layout layout) {
    std::set<const Json*> seen;
    std::erase_if(schemas, [&](const Json* one) { return one->is_null() || *one == true || !seen.insert(one).second; });
    const auto any = grammar_.any_.find(layout);
    if (schemas.empty() && any != grammar_.any_.end()) return any->second;
    const auto [entry, is_new] = known_.try_emplace({schemas, layout});
    Known& known = entry->second;
    if (!is_new) return known.is_written || !known.name.empty() ? known.name : known.name = rules_.NewName();

    std::vector<std::string> alternatives;
    if (++depth_ <= kMaxValueDepth) {
      for (const Branch& branch : brancher_.BranchesOf(schemas)) {
        if (!budget_.exhausted()) AddBranch(branch, schemas, layout, alternatives);
      }
    }
    // The validator's answers, which some alternatives rest on, mean nothing once the budget is exhausted.
    if (depth_-- > kMaxValueDepth || budget_.exhausted()) alternatives = {AnyValue(layout, "a schema of this size")};
    const std::string rule = rules_.Choice(std::move(alternatives));
    known.is_written = true;
    if (known.name.empty()) return known.name = rule;
    rules_.Define(known.name, rule.empty() ? AnyValue(layout, "$ref") : rule);
    return known.name;
  }

 private:
  // A schema that refers to itself gets its name before it is written.
  struct Known {
    std::string name;
    bool is_written = false;
  };

  void Omit(const std::string& keyword) {
    if (grammar_.omission_.empty()) grammar_.omission_ = keyword;
  }

  std::string AnyValue(Layout layout, const char* omission) {
    Omit(omission);
    return grammar_.any_.at(layout);
  }

  std::string Mark(const char* text) { return rules_.Choice({Sequence({gap_, Literal(text)})}); }
  std::string Separator(const char* text) { return rules_.Choice({Sequence({gap_, Literal(text), gap_})}); }

  void AddBranch(const Branch& branch, const Schemas& schemas, Layout layout, std::vector<std::string>& out) {
    const bool is_arguments = layout == Layout::kJsonArguments || layout == grammar_.arguments_layout_;
    const std::string after =
        layout == Layout::kXmlValue ? " " + rules_.Choice({rules_.Spelled(grammar_.spelling_.value_end)}) : "";
    const auto add = [&](const std::string& json) { out.push_back(json.empty() ? "" : json + after); };
    const auto add_if_valid = [&](const Json& value) {
      if ((is_arguments && !value.is_object()) || !validator_.FitsAll(value, schemas)) return;
      add(layout == Layout::kXmlValue && value.is_string() ? rules_.Spelled(value.get<std::string>())
                                                           : Constant(value));
    };
    if (const std::optional<Schemas> options = OptionsOf(branch); options && layout != Layout::kXmlArguments) {
      for (const Json* option : *options) add_if_valid(*option);
      return;
    }
    if (branch.is_incomplete) Omit("a combination of this size");
    for (const char* keyword : {"not", "if", "contains", "unevaluatedItems", "unevaluatedProperties"}) {
      if (!ValuesOf(branch, keyword).empty()) Omit(keyword);
    }
    const Types types = TypesOf(branch) & (is_arguments ? kObject : kAnyType);
    if ((types & kNull) != 0) add_if_valid(nullptr);
    for (const bool value : {true, false}) {
      if ((types & kBoolean) != 0) add_if_valid(value);
    }
    if ((types & kNumber) != 0) add(Number(branch, /*is_integer=*/(types & kFraction) == 0));
    if ((types & kArray) != 0) add(Array(branch));
    if ((types & kObject) != 0) add(Object(branch, /*is_xml=*/layout == Layout::kXmlArguments));
    if ((types & kString) == 0) return;
    const bool is_xml = layout == Layout::kXmlValue;
    const std::string text = String(branch, Dfa::AnyText(), is_xml || is_gemma_ ? Quoting::kRawValue : Quoting::kJson);
    out.push_back(is_xml ? text : Sequence({is_gemma_ ? GemmaQuote() : rules_.Spelled("\""), text}));
  }

  std::string GemmaQuote() { return rules_.Shared(Literal(kGemmaQuote)); }

  std::string GemmaString(const std::string& text) {
    if (text.find(kGemmaQuote) != std::string::npos) return "";
    return Sequence({GemmaQuote(), rules_.Spelled(text), GemmaQuote()});
  }

  // A known key, as KeyAndValue takes it.
  std::string Key(const std::string& name, bool is_xml) {
    if (!is_xml && !is_gemma_) return rules_.Spelled(Dump(name).substr(1));
    const bool is_bare = is_xml || GemmaBareKeys().Accepts(name);
    return Sequence({is_bare ? rules_.Spelled(name) : GemmaString(name), rules_.Spelled(grammar_.spelling_.after_key)});
  }

  std::string KeyAndColon(const std::string& key) {
    return is_gemma_ ? key : Sequence({rules_.Spelled("\""), key, Separator(":")});
  }

  std::string Constant(const Json& value) {
    if (is_gemma_ && value.is_string()) return GemmaString(value.get<std::string>());
    if (!value.is_structured()) {
      const std::string text = Dump(value);
      if (!value.is_number_float() || !text.ends_with(".0")) return rules_.Spelled(text);
      return rules_.Choice({rules_.Spelled(text), rules_.Spelled(text.substr(0, text.size() - 2))});
    }
    std::vector<std::string> parts = {rules_.Spelled(value.is_array() ? "[" : "{")};
    std::vector<std::string> keys;
    for (auto entry = value.begin(); value.is_object() && entry != value.end(); ++entry) keys.push_back(entry.key());
    if (is_gemma_) SortKeys(keys);
    for (size_t i = 0; i < value.size(); ++i) {
      parts.push_back(i == 0 ? gap_ : Separator(","));
      if (value.is_object()) parts.push_back(KeyAndColon(Key(keys[i], /*is_xml=*/false)));
      parts.push_back(Constant(value.is_object() ? value[keys[i]] : value[i]));
    }
    parts.push_back(Mark(value.is_array() ? "]" : "}"));
    return Sequence(parts);
  }

  std::string Number(const Branch& branch, bool is_integer) {
    NumberRange range{.is_integer = is_integer};
    for (const std::string keyword : {"minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"}) {
      for (const Json* bound : ValuesOf(branch, keyword.c_str())) {
        (keyword.ends_with("inimum") ? range.lower : range.upper).push_back({DecimalOf(*bound), keyword[0] == 'e'});
      }
    }
    for (const Json* divisor : ValuesOf(branch, "multipleOf")) range.divisors.push_back(DecimalOf(*divisor));
    const auto [known, is_new] = grammar_.numbers_.try_emplace(range);
    if (!is_new) return known->second;
    std::vector<std::string> alternatives;
    for (const bool negative : {false, true}) {
      const char* keywords = "multipleOf, minimum or maximum";
      const Spellings spellings = SpellNumbers(range, negative, budget_);
      if (!spellings.is_exact) Omit(keywords);
      for (const std::vector<Dfa>& form : spellings.forms) {
        std::vector<std::string> parts = {negative ? Literal("-") : kNothing};
        for (const Dfa& part : form) {
          const auto [digits, is_exact] = grammar_.texts_.Text(part, {}, Quoting::kNone);
          if (!is_exact) Omit(keywords);
          if (!is_exact && !branch.parts.empty()) return known->second = Number(Branch(), is_integer);
          parts.push_back(digits);
        }
        alternatives.push_back(Sequence(parts));
      }
    }
    return known->second = rules_.Choice(std::move(alternatives));
  }

  // Narrows `dfa` to the texts that are in `other`, or with `excludes` to those that are not.
  void Narrow(Dfa& dfa, const std::optional<Dfa>& other, bool excludes, const char* keyword) {
    std::optional<Dfa> both = other ? (excludes ? Subtract : Intersect)(dfa, *other, budget_) : std::nullopt;
    both ? void(dfa = *std::move(both)) : Omit(keyword);
  }

  void NarrowByPattern(Dfa& dfa, const std::string& source, bool excludes) {
    const Language& language = schema_.PatternOf(source).language();
    if (!language.is_exact) Omit("pattern");
    if (language.is_exact || !excludes) Narrow(dfa, language.dfa, excludes, "pattern");
  }

  std::optional<Dfa> StringsAmong(const Schemas& values) {
    std::vector<std::string> texts;
    for (const Json* value : values) {
      if (value->is_string()) texts.push_back(value->get<std::string>());
    }
    return OneOfTexts(texts, budget_);
  }

  // The strings of `dfa` that fit the branch, from after their opening quote.
  std::string String(const Branch& branch, Dfa dfa, Quoting quoting) {
    if (const std::optional<Schemas> options = OptionsOf(branch)) Narrow(dfa, StringsAmong(*options), false, "enum");
    for (const Json* pattern : ValuesOf(branch, "pattern")) NarrowByPattern(dfa, pattern->get<std::string>(), false);
    for (const Json* format : ValuesOf(branch, "format")) {
      if (const Dfa* known = FormatDfa(format->get<std::string>())) Narrow(dfa, *known, false, "format");
    }
    for (const Json* negated : ValuesOf(branch, "not")) {
      if (!IsPlainExclusion(*negated)) continue;
      const std::optional<Schemas> options = OptionsOf(*negated);
      options ? Narrow(dfa, StringsAmong(*options), true, "not")
              : NarrowByPattern(dfa, negated->front().get<std::string>(), true);
    }
    const auto [rule, is_exact] = grammar_.texts_.Text(dfa, CountsOf(branch, "minLength", "maxLength"), quoting);
    if (!is_exact) Omit("pattern or format, at this length,");
    return rule;
  }

  std::string Array(const Branch& branch) {
    Counts counts = CountsOf(branch, "minItems", "maxItems");
    for (const Json* unique : ValuesOf(branch, "uniqueItems")) {
      if (*unique == true) Omit("uniqueItems");
    }
    const bool has_contains = !ValuesOf(branch, "contains").empty();
    if (has_contains && ValuesOf(branch, "minContains").empty()) counts.least = std::max<int64_t>(counts.least, 1);
    int64_t leading = 1;
    for (const Branch::Part& part : branch.parts) leading = std::max(leading, std::ssize(LeadingItems(*part.schema)));
    const auto item = [&](size_t index) {
      Schemas schemas;
      for (const Branch::Part& part : branch.parts) {
        const Json& first = LeadingItems(*part.schema);
        const Json& own = index < first.size() ? first[index] : FurtherItems(*part.schema);
        if (!own.is_null()) schemas.push_back(&own);
      }
      const bool is_unevaluated = schemas.empty() && !has_contains && KnowsWhatIsEvaluated(branch);
      return Value(is_unevaluated ? InnermostUnevaluated(branch, "unevaluatedItems") : schemas, inner_layout_);
    };
    // What follows so many items, from the last of the leading ones back to none.
    std::string rest = Sequence(
        {rules_.Repeat(rules_.Choice({Sequence({Separator(","), item(leading)})}), counts.After(leading)), Mark("]")});
    for (int64_t index = leading - 1; index >= 0 && !budget_.exhausted(); --index) {
      const bool may_end = index >= counts.least && index <= counts.most;
      rest =
          rules_.Choice({may_end ? Mark("]") : "", Sequence({index == 0 ? gap_ : Separator(","), item(index), rest})});
    }
    return rules_.Choice({Sequence({rules_.Spelled("["), rest})});
  }

  // `key` runs from after the opening of a key to its end.
  std::string KeyAndValue(const std::string& key, const Schemas& schemas, bool is_xml) {
    const std::string value = Value(schemas, is_xml ? Layout::kXmlValue : inner_layout_);
    if (!is_xml) return Sequence({KeyAndColon(key), value});
    const ParameterSpelling& xml = grammar_.spelling_;
    return Sequence({rules_.Choice({rules_.Spelled(xml.before_key)}), key, rules_.Shared(xml.before_value), value,
                     rules_.Shared(xml.after_value)});
  }

  // A member whose key is none of `listed`. With `is_closed`, the key must match one of `patternProperties`.
  std::string OtherMember(const Branch& branch, const std::vector<std::string>& listed, bool is_closed, bool is_xml) {
    std::set<std::string> sources;
    for (const Json* patterns : ValuesOf(branch, "patternProperties")) {
      for (const auto& entry : patterns->items()) sources.insert(entry.key());
    }
    if (is_closed && sources.empty()) return "";
    static const Dfa xml_keys = BuiltInDfa(R"(^[^<>"\s]([^<>\n]*[^<>\s])?$)");
    Dfa unlisted = is_xml ? xml_keys : is_gemma_ ? GemmaBareKeys() : Dfa::AnyText();
    Narrow(unlisted, OneOfTexts(listed, budget_), true, "additionalProperties");
    const auto key_in = [&](const Dfa& dfa) {
      std::vector<std::string> keys;
      for (const Branch& names : brancher_.BranchesOf(ValuesOf(branch, "propertyNames"))) {
        if ((TypesOf(names) & kString) != 0)
          keys.push_back(String(names, dfa, is_xml || is_gemma_ ? Quoting::kRawKey : Quoting::kJson));
      }
      return rules_.Choice(std::move(keys));
    };
    if (sources.size() > kMaxKeyPatterns) {
      Omit("patternProperties");
      return rules_.Choice({KeyAndValue(key_in(unlisted), {}, is_xml)});
    }
    std::vector<std::string> members;
    for (size_t subset = is_closed ? 1 : 0; subset < size_t{1} << sources.size(); ++subset) {
      const auto matches = [&](const std::string& source) {
        return (subset >> std::distance(sources.begin(), sources.find(source)) & 1U) != 0;
      };
      Dfa keys = unlisted;
      for (const std::string& source : sources) NarrowByPattern(keys, source, /*excludes=*/!matches(source));
      const Schemas schemas = PropertySchemas(branch, nullptr, matches, budget_);
      if (std::ranges::any_of(schemas, [](const Json* one) { return *one == false; })) continue;
      members.push_back(KeyAndValue(key_in(keys), schemas, is_xml));
    }
    return rules_.Choice(std::move(members));
  }

  std::string Object(const Branch& branch, bool is_xml) {
    std::vector<std::string> names;
    std::set<std::string> seen;
    std::set<std::string> required;
    bool is_closed = false;
    for (const bool conditions : {false, true}) {
      for (const Branch::Part& part : branch.parts) {
        if (part.is_condition != conditions) continue;
        const Json& properties = Member(*part.schema, "properties");
        is_closed |= !conditions && !properties.is_null();
        for (const auto& entry : properties.items()) {
          if (seen.insert(entry.key()).second) names.push_back(entry.key());
        }
      }
    }
    for (const Json* list : ValuesOf(branch, "required")) {
      for (const Json& name : *list) {
        required.insert(name.get<std::string>());
        if (seen.insert(name.get<std::string>()).second) names.push_back(name.get<std::string>());
      }
    }
    for (const char* keyword : {"additionalProperties", "unevaluatedProperties"}) {
      for (const Json* others : ValuesOf(branch, keyword)) is_closed &= *others == false;
    }
    if (is_gemma_) SortKeys(names);
    Members members{.counts = CountsOf(branch, "minProperties", "maxProperties")};
    is_closed &= !branch.is_incomplete && members.counts.least <= std::ssize(names);
    for (const std::string& name : names) {
      if (budget_.exhausted()) return "";
      const auto matches = [&](const std::string& source) {
        return schema_.PatternOf(source).IsFoundIn(name, budget_);
      };
      const std::string key = Key(name, is_xml);
      const bool is_allowed = validator_.FitsAll(name, ValuesOf(branch, "propertyNames"));
      members.listed.push_back(
          {is_allowed ? KeyAndValue(key, PropertySchemas(branch, &name, matches, budget_), is_xml) : "",
           required.contains(name)});
    }
    members.other = OtherMember(branch, names, is_closed, is_xml);
    const Punctuation marks =
        is_xml ? Punctuation() : Punctuation{rules_.Spelled("{"), gap_, Separator(","), Mark("}")};
    if (std::optional<std::string> rule = ObjectRule(members, marks, rules_)) return *std::move(rule);
    Omit("minProperties or maxProperties");
    members.counts = {};
    return *ObjectRule(members, marks, rules_);
  }

  SchemaGrammar& grammar_;
  Rules& rules_;
  Budget& budget_;
  const bool is_gemma_;
  const Layout inner_layout_;  // of what arrays and objects hold
  const std::string gap_;
  const Schema& schema_;
  Brancher brancher_;
  Validator validator_;
  std::map<std::pair<Schemas, Layout>, Known> known_;
  int depth_ = 0;
};

SchemaGrammar::SchemaGrammar(const ParameterSpelling* spelling)
    : spelling_(spelling != nullptr ? *spelling : ParameterSpelling()),
      arguments_layout_(spelling == nullptr           ? Layout::kJsonArguments
                        : spelling->is_gemma_notation ? Layout::kGemmaArguments
                                                      : Layout::kXmlArguments),
      rules_(budget_),
      texts_(rules_, budget_, spelling_),
      gap_(kNothing) {
  // Most tokens begin with a space. The lookahead lets xgrammar rule them out in advance, and not at every step.
  for (int i = 0; i < kMaxWhitespace; ++i) {
    gap_ = rules_.Choice({absl::StrCat(R"("" | [ \n\r\t] )", gap_, R"( (=[",:{}\[\]0-9tfn\-]))")});
  }
  const std::shared_ptr<const Schema> anything = Schema::Create(true, /*is_lenient=*/false, patterns_).value();
  std::vector layouts = {Layout::kJson, Layout::kJsonArguments};
  if (spelling != nullptr) {
    layouts.push_back(spelling->is_gemma_notation ? Layout::kGemmaValue : Layout::kXmlValue);
    layouts.push_back(arguments_layout_);
  }
  for (const Layout layout : layouts) {
    const std::string rule = Add(*anything, layout);
    any_[layout] = rule;
  }
}

std::string SchemaGrammar::Add(const Schema& schema, Layout layout) {
  return Writer(*this, schema, layout).Value({&schema.root()}, layout);
}

}  // namespace sfi::schema
