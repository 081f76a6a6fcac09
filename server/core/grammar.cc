#include "server/core/grammar.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/core/grammar_formats.h"
#include "server/core/harmony_grammar.h"
#include "server/core/served_model.h"
#include "server/parse/call_format.h"
#include "server/parse/call_syntax.h"
#include "server/parse/json_input.h"
#include "server/parse/reply_parser.h"
#include "server/schema/schema_grammar.h"

namespace sfi {
namespace {

using Json = nlohmann::ordered_json;
using formats::AnyText;
using formats::Either;
using formats::Format;
using formats::InTurn;
using formats::Optional;
using formats::Tag;
using formats::Text;
using schema::Layout;

bool AllowsOneCall(const ChatPrompt& chat) {
  return chat.tool_choice == ToolChoice::kNamed || !chat.parallel_tool_calls;
}

bool IsStrict(const Json& function) { return Member(function, "strict") == true; }

absl::Status Unenforceable(const std::string& field, const std::string& cause) {
  return absl::InvalidArgumentError(absl::StrCat(field, " cannot be enforced: ", cause));
}

// Turns one request's schemas into formats, and keeps them for checking its output.
class SchemaFormats {
 public:
  explicit SchemaFormats(const CallFormat& format) : written_(format.written), grammar_(written_.parameters) {}

  absl::StatusOr<Json> Answer(Json source, const std::string& field) {
    SFI_ASSIGN_OR_RETURN(const Written written, WriteStrictly(std::move(source), Layout::kJson, field));
    kept_.answer = written.schema;
    kept_.answer_field = field;
    return Finish(written.rule);
  }

  Json AnyObject() { return Finish(grammar_.any(Layout::kJsonArguments)); }

  // Replaces the schemas within a client's structural tag. Their part of the output is not known, so it cannot be
  // checked, and the grammar must hold all of them.
  absl::Status ReplaceSchemas(Json& format, const std::string& field) {
    if (!format.is_structured()) return absl::OkStatus();
    if (!format.contains("json_schema")) {
      for (Json& part : format) SFI_RETURN_IF_ERROR(ReplaceSchemas(part, field));
      return absl::OkStatus();
    }
    const size_t plain_keys =
        1 + (Member(format, "type") == "json_schema" ? 1 : 0) + (Member(format, "style") == "json" ? 1 : 0);
    if (format.size() > plain_keys) return absl::OkStatus();  // it has options that only xgrammar knows
    SFI_ASSIGN_OR_RETURN(const Written written, WriteStrictly(std::move(format["json_schema"]), Layout::kJson, field));
    if (!grammar_.omission().empty()) {
      return Unenforceable(field, grammar_.omission() + " is not supported within a structural tag");
    }
    format = Finish(written.rule);
    return absl::OkStatus();
  }

  // The tag of any one call, as the chat templates write it. Adapters have checked that each function has a name.
  absl::StatusOr<Json> Call(const ChatPrompt& chat, const Json& callable) {
    const Layout layout = grammar_.arguments_layout();
    std::vector<std::pair<std::string, std::string>> tools;
    for (const Json& tool : callable) {
      const Json& function = tool["function"];
      const auto& name = function["name"].get_ref<const std::string&>();
      if ((chat.tool_choice == ToolChoice::kNamed && name != chat.tool_name) || kept_.tools.contains(name)) continue;
      SFI_ASSIGN_OR_RETURN(std::string arguments, Arguments(function, layout));
      tools.emplace_back(name, std::move(arguments));
    }
    if (tools.empty()) {
      return absl::InvalidArgumentError(
          absl::StrCat("tool_choice names ", Quoted(chat.tool_name), ", which is not among the tools"));
    }
    kept_.needs_call = chat.tool_choice != ToolChoice::kAuto;
    std::vector<std::string> forms;
    forms.reserve(written_.spellings.size());
    for (const CallSpelling& spelling : written_.spellings)
      forms.push_back(SpellCalls(spelling, tools, AllowsOneCall(chat)));
    Json call = Finish(grammar_.rules().Choice(std::move(forms)));
    if (written_.begin.empty()) return call;
    return Tag(std::string(written_.begin), std::move(call), std::string(written_.end));
  }

  std::shared_ptr<const ReplySchemas> TakeSchemas() {
    return kept_.answer || !kept_.tools.empty() ? std::make_shared<const ReplySchemas>(std::move(kept_)) : nullptr;
  }

 private:
  struct Written {
    std::shared_ptr<const schema::Schema> schema;
    std::string rule;  // empty if no value fits
  };

  absl::StatusOr<Written> Write(Json source, Layout layout, bool is_lenient) {
    SFI_ASSIGN_OR_RETURN(const auto read, schema::Schema::Create(std::move(source), is_lenient, grammar_.patterns()));
    return Written{read, grammar_.Add(*read, layout)};
  }

  absl::StatusOr<Written> WriteStrictly(Json source, Layout layout, const std::string& field) {
    absl::StatusOr<Written> written = Write(std::move(source), layout, /*is_lenient=*/false);
    if (!written.ok()) return Unenforceable(field, std::string(written.status().message()));
    if (written->rule.empty())
      return Unenforceable(field, layout == Layout::kJson ? "no value fits it" : "no object fits it");
    return written;
  }

  // A tool that is not strict is never refused: its bad keywords are ignored, and so is a schema that nothing fits.
  absl::StatusOr<std::string> Arguments(const Json& function, Layout layout) {
    const auto& name = function["name"].get_ref<const std::string&>();
    const bool is_strict = IsStrict(function);
    Json source = Member(function, "parameters");
    if (source.is_null()) source = {{"properties", Json::object()}};
    const std::string field = "the schema of the tool " + Quoted(name);
    absl::StatusOr<Written> written = is_strict ? WriteStrictly(std::move(source), layout, field)
                                                : Write(std::move(source), layout, /*is_lenient=*/true);
    if (written.ok() && written->rule.empty()) written = Write(true, layout, /*is_lenient=*/true);
    SFI_RETURN_IF_ERROR(written.status());
    kept_.tools[name] = {written->schema, is_strict};
    return written->rule;
  }

  // `tools` has the rule of each one's arguments.
  std::string SpellCalls(const CallSpelling& spelling, const std::vector<std::pair<std::string, std::string>>& tools,
                         bool is_single) {
    schema::Rules& rules = grammar_.rules();
    std::vector<std::string> calls;
    calls.reserve(tools.size());
    for (const auto& [name, arguments] : tools) {
      calls.push_back(schema::Sequence({rules.Spelled(spelling.name_is_json ? JsonString(name) : name),
                                        rules.Shared(spelling.before_arguments), arguments}));
    }
    std::string call = rules.Choice(std::move(calls));
    if (spelling.before_name.empty()) return call;
    call = rules.Choice(
        {schema::Sequence({rules.Shared(spelling.before_name), call, rules.Shared(spelling.after_arguments)})});
    if (spelling.list_open.empty()) return call;
    const std::string further = rules.Choice({schema::Sequence({rules.Shared(spelling.list_separator), call})});
    return schema::Sequence({rules.Shared(spelling.list_open), call,
                             is_single ? schema::kNothing : rules.Repeat(further, {}),
                             rules.Shared(spelling.list_close)});
  }

  Json Finish(const std::string& rule) { return Format("grammar", "grammar", grammar_.rules().Grammar(rule)); }

  const CallFormat::Written& written_;
  schema::SchemaGrammar grammar_;
  ReplySchemas kept_;
};

absl::StatusOr<Json> ConstraintFormat(const Constraint& constraint, SchemaFormats& schemas) {
  using enum Constraint::Kind;
  const std::string& field = constraint.field;
  if (constraint.text.empty() && constraint.choices.empty()) return absl::InvalidArgumentError(field + " is empty");
  size_t bytes = constraint.text.size();
  for (const std::string& choice : constraint.choices) bytes += choice.size() + 1;
  if (bytes > kMaxConstraintBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat(field, " has ", bytes, " bytes, and the limit is ", kMaxConstraintBytes));
  }
  if (constraint.kind == kRegex) return Format("regex", "pattern", constraint.text);
  if (constraint.kind == kGrammar) return Format("grammar", "grammar", constraint.text);
  if (constraint.kind == kChoice) {
    Json choices = Json::array();
    for (const std::string& choice : constraint.choices) choices.push_back(Text(choice));
    return Format("or", "elements", std::move(choices));
  }
  if (constraint.kind == kJsonSchema && constraint.text == Constraint::kAnyObject) return schemas.AnyObject();
  SFI_ASSIGN_OR_RETURN(Json object, ParseJsonObject(constraint.text, field));
  if (constraint.kind == kJsonSchema) return schemas.Answer(std::move(object), field);
  if (!object["format"].is_object()) return absl::InvalidArgumentError(field + " must have a format");
  SFI_RETURN_IF_ERROR(schemas.ReplaceSchemas(object["format"], field));
  return absl::StatusOr<Json>(absl::in_place, std::move(object["format"]));
}

// `answer` is what the reply must be if it makes no call; null if that is free.
Json ToolsFormat(const ChatPrompt& chat, const CallFormat& format, Json call, Json answer) {
  const bool is_auto = chat.tool_choice == ToolChoice::kAuto;
  Json calls = Format("tags_with_separator", "tags", Json::array({std::move(call)}));
  calls["stop_after_first"] = AllowsOneCall(chat);
  if (is_auto && answer.is_null()) {
    if (format.is_tagged) {  // calls may come anywhere in the text
      calls["type"] = "triggered_tags";
      calls["triggers"] = Json::array({format.open});
      return calls;
    }
    answer = InTurn(Format("regex", "pattern", R"([^{ \t\r\n])"), AnyText());
  }
  calls["separator"] = format.written.separator;
  calls["at_least_one"] = true;
  if (format.written.newline_is_optional) {
    Json one = InTurn(Optional(Text("\n")), std::move(calls["tags"][0]));
    calls = AllowsOneCall(chat) ? std::move(one) : Format("plus", "content", std::move(one));
  }
  return is_auto ? Either(std::move(calls), std::move(answer)) : std::move(calls);
}

// A SentencePiece model begins its reply with a space, which decoding drops. Where the text that is asked for could
// itself begin with a space, the model must write the one that is dropped.
Json AfterDroppedSpace(const std::optional<Constraint>& constraint, Json format) {
  using enum Constraint::Kind;
  const auto begins_with_space = [](const std::string& choice) { return choice.starts_with(' '); };
  const bool is_needed = constraint && constraint->kind != kJsonSchema &&
                         (constraint->kind != kChoice || std::ranges::any_of(constraint->choices, begins_with_space));
  return InTurn(is_needed ? Text(" ") : Optional(Text(" ")), std::move(format));
}

// `format` is null if the answer is free.
Json AfterReasoning(const ReplyRules& rules, std::optional<int32_t> budget, std::optional<int32_t> close_token,
                    Json format) {
  const ReasoningStart start = rules.reasoning;
  if (start == ReasoningStart::kNowhere) return format;
  const bool is_open = start == ReasoningStart::kAtOnce;
  const ReasoningTags& tags = TagsOf(rules.reasoning_format);
  Json thoughts = AnyText();
  if (budget) thoughts["max_tokens"] = *budget;
  Json reasoning = Tag(is_open ? "" : std::string(tags.open), std::move(thoughts), std::string(tags.close));
  // At the budget the model must get the very token that it was trained to end with, and not its letters.
  if (budget && close_token) {
    reasoning["content"]["excludes"] = Json::array({tags.close});
    reasoning["end"] = Format("token", "token", *close_token);
  }
  // GLM-4.5 begins with a newline. In a free reply that must not rule its reasoning out, with tools or without.
  if (!is_open && (format.is_null() || CallFormatOf(rules.tool_format).written.newline_is_optional)) {
    reasoning = InTurn(Optional(Text("\n")), std::move(reasoning));
  }
  if (format.is_null()) {
    Json both = InTurn(std::move(reasoning), AnyText());
    return is_open ? both : Either(std::move(both), Format("any_text", "excludes", Json::array({tags.open})));
  }
  // Free text around calls could otherwise hold reasoning of any length.
  if (budget && format["type"] == "triggered_tags") format["excludes"] = Json::array({tags.open});
  reasoning = InTurn(std::move(reasoning), Format("regex", "pattern", R"(\n{0,2})"));
  return InTurn(is_open ? std::move(reasoning) : Optional(std::move(reasoning)), std::move(format));
}

}  // namespace

std::vector<std::string> GrammarVocabulary(const Tokenizer& tokenizer, int32_t vocab_size) {
  std::vector<std::string> tokens(std::min(tokenizer.size(), vocab_size));
  for (int32_t id = 0; id < std::ssize(tokens); ++id) {
    if (!tokenizer.IsSpecial(id) || IsAnyTag(tokenizer.TokenBytes(id))) tokens[id] = tokenizer.TokenBytes(id);
  }
  return tokens;
}

absl::StatusOr<ReplyGrammar> MakeGrammar(const GenerationRequest& request, const ReplyRules& rules,
                                         const GrammarTokens& tokens) {
  const auto* chat = std::get_if<ChatPrompt>(&request.prompt.content);
  const bool enforces_tools =
      rules.tool_format != ToolFormat::kNone &&
      (request.constraint || chat->tool_choice != ToolChoice::kAuto || chat->allowed_tools ||
       std::ranges::any_of(*rules.tools, [](const Json& tool) { return IsStrict(tool["function"]); }));
  ReplyGrammar grammar;
  GrammarSpec& spec = grammar.spec;
  Json format;
  Json call;
  if (request.constraint || enforces_tools) {
    SchemaFormats schemas(CallFormatOf(rules.tool_format));
    if (request.constraint) {
      SFI_ASSIGN_OR_RETURN(format, ConstraintFormat(*request.constraint, schemas));
      spec = {.strict = request.constraint->kind != Constraint::Kind::kJsonSchema, .field = request.constraint->field};
    }
    if (enforces_tools) {
      SFI_ASSIGN_OR_RETURN(call, schemas.Call(*chat, *rules.tools));
      absl::StrAppend(&spec.field, spec.field.empty() ? "" : " or ", "a schema in tools");
    }
    grammar.schemas = schemas.TakeSchemas();
  }
  const std::optional<int32_t> budget = chat != nullptr ? chat->thinking_token_budget : std::nullopt;
  if (budget.value_or(0) < 0) return absl::InvalidArgumentError("thinking_token_budget must be at least -1");
  if (format.is_null() && call.is_null()) {
    const bool may_reason = rules.reasoning != ReasoningStart::kNowhere || rules.harmony == HarmonyStart::kInHeader;
    if (!budget || !may_reason) return grammar;
    spec.field = "thinking_token_budget";
  }
  if (rules.harmony) {
    format = HarmonyFormat(*chat, *rules.harmony, std::move(format), std::move(call), tokens.think_close);
  } else {
    if (!call.is_null())
      format = ToolsFormat(*chat, CallFormatOf(rules.tool_format), std::move(call), std::move(format));
    format = AfterReasoning(rules, budget, tokens.think_close, std::move(format));
    if (tokens.drops_first_space && rules.reasoning != ReasoningStart::kAtOnce) {
      format = AfterDroppedSpace(request.constraint, std::move(format));
    }
  }
  spec.structural_tag =
      Format("structural_tag", "format", std::move(format)).dump(-1, ' ', false, Json::error_handler_t::replace);
  return grammar;
}

}  // namespace sfi
