#include "server/parse/call_format.h"

#include <algorithm>
#include <array>

#include "server/parse/call_syntax.h"
#include "server/parse/cursor.h"
#include "server/parse/gemma_call.h"
#include "server/parse/glm_call.h"
#include "server/parse/harmony_header.h"
#include "server/parse/json_call.h"
#include "server/parse/mistral_call.h"
#include "server/parse/xml_call.h"

namespace sfi {
namespace {

bool Holds(std::string_view source, std::string_view part) { return source.find(part) != std::string_view::npos; }

template <typename Reader>
std::unique_ptr<CallReader> MakeReader(const ReplyRules& rules, std::string_view opening, bool is_enforced) {
  return std::make_unique<Reader>(rules, opening, is_enforced);
}

bool BeginsOfferedObject(Cursor& text, const ReplyRules& rules) {
  return text.Take(R"({ "type" : "function")") ||
         (text.Take(R"({ "name" : ")") && IsOffered(text.TakeName('"'), rules));
}

bool BeginsJsonCall(Cursor& text, bool is_tagged, const ReplyRules& rules) {
  return is_tagged ? text.Take("{") : BeginsOfferedObject(text, rules);
}

constexpr std::array kHermesTags = {kCallOpen, kCallClose};
constexpr std::array kHermesSpellings = {
    CallSpelling{.name_is_json = true, .before_arguments = R"(", \"arguments\": ")"}};
constexpr CallFormat kHermesFormat = {
    .id = ToolFormat::kHermes,
    .is_in_template =
        [](std::string_view source) {
          return Holds(source, kCallOpen) && (Holds(source, R"("arguments\": )") || Holds(source, R"("arguments": )"));
        },
    .open = kCallOpen,
    .close = kCallClose,
    .tags = kHermesTags,
    .make_reader = MakeReader<JsonCall>,
    .recovery = {.first_bytes = "<{", .begins_call = BeginsJsonCall, .separators = "}", .bare_needs_close = true},
    .written = {.begin = "<tool_call>\n{\"name\": ",
                .spellings = kHermesSpellings,
                .end = "}\n</tool_call>",
                .separator = "\n"},
    .past_calls = R"(
{%- for call in calls %}
  {{- '\n' if content or not loop.first }}
  {{- '<tool_call>\n' ~ {'name': call.name, 'arguments': call.arguments} | tojson ~ '\n</tool_call>' }}
{%- endfor %})"};

constexpr std::array kLlamaSpellings = {
    CallSpelling{.name_is_json = true, .before_arguments = R"(", \"parameters\": ")"}};
constexpr CallFormat kLlamaFormat = {
    .id = ToolFormat::kLlama3,
    .is_in_template =
        [](std::string_view source) {
          return Holds(source, "<|start_header_id|>") && Holds(source, R"("parameters": )");
        },
    .open = "<|python_tag|>",
    .close = kCallClose,  // only as a slip, after a misplaced call
    .is_tagged = false,
    .make_reader = MakeReader<JsonCall>,
    .recovery = {.first_bytes = "<{", .begins_call = BeginsJsonCall, .separators = ";"},
    .written = {.begin = R"({"name": )", .spellings = kLlamaSpellings, .end = "}", .separator = "; "},
    .past_calls = R"(
{%- for call in calls %}
  {{- '; ' if not loop.first else '\n' if content }}
  {{- {'name': call.name, 'parameters': call.arguments} | tojson }}
{%- endfor %})"};

bool BeginsQwenXmlCall(Cursor& text, bool /*is_tagged*/, const ReplyRules& rules) {
  if (!text.Take(kFunctionOpen) || !IsOffered(text.TakeName('>'), rules)) return false;
  return text.Take(" ") && (text.Take(kParameterOpen) || text.Take(kFunctionClose));
}

constexpr std::array kQwenXmlTags = {kCallOpen, kCallClose, kFunctionOpen, kFunctionClose};
constexpr std::array kQwenXmlSpellings = {CallSpelling{.before_arguments = R"(">\n")"}};
constexpr ParameterSpelling kQwenXmlParameters = {.before_key = "<parameter=",
                                                  .after_key = ">",
                                                  .before_value = R"("\n")",
                                                  .value_end = "\n</parameter>",
                                                  .closing_tag = "</parameter>",
                                                  .after_value = R"("\n")",
                                                  .not_in_text = "\n<parameter="};
constexpr CallFormat kQwenXmlFormat = {
    .id = ToolFormat::kQwenXml,
    .is_in_template =
        [](std::string_view source) {
          return Holds(source, kCallOpen) && Holds(source, kFunctionOpen) && Holds(source, "<parameter=");
        },
    .open = kCallOpen,
    .close = kCallClose,
    .tags = kQwenXmlTags,
    .make_reader = MakeReader<XmlCall>,
    .recovery = {.first_bytes = "<", .begins_call = BeginsQwenXmlCall, .separators = "}"},
    .written = {.begin = "<tool_call>\n<function=",
                .spellings = kQwenXmlSpellings,
                .end = "</function>\n</tool_call>",
                .separator = "\n",
                .parameters = &kQwenXmlParameters},
    .past_calls = R"(
{%- for call in calls %}
  {{- '\n' if content or not loop.first }}
  {{- '<tool_call>\n<function=' ~ call.name ~ '>\n' }}
  {%- for key, value in call.arguments | items %}
    {{- '<parameter=' ~ key ~ '>\n' ~ (value if value is string else value | tojson) ~ '\n</parameter>\n' }}
  {%- endfor %}
  {{- '</function>\n</tool_call>' }}
{%- endfor %})"};

// Without its tag, a call could begin at any word.
bool BeginsGlmCall(Cursor& text, bool is_tagged, const ReplyRules& rules) {
  return is_tagged && IsOffered(TakeToolName(text, rules), rules) && text.Take(" <");
}

// GLM-4.5 and 4.6 put a newline between elements, and GLM-4.7 does not. The grammar leaves that to the model.
constexpr std::string_view kOptionalNewline = R"(("" | "\n"))";
constexpr std::array kGlmSpellings = {CallSpelling{.before_arguments = kOptionalNewline}};
constexpr ParameterSpelling kGlmParameters = {.before_key = kArgKeyOpen,
                                              .after_key = kArgKeyClose,
                                              .before_value = R"(("<arg_value>" | "\n<arg_value>"))",
                                              .value_end = kArgValueClose,
                                              .closing_tag = kArgValueClose,
                                              .after_value = kOptionalNewline};
constexpr CallFormat kGlmFormat = {
    .id = ToolFormat::kGlm,
    .is_in_template = [](std::string_view source) { return Holds(source, kCallOpen) && Holds(source, kArgKeyOpen); },
    .open = kCallOpen,
    .close = kCallClose,
    .tags = kGlmTags,
    .make_reader = MakeReader<GlmCall>,
    .recovery = {.first_bytes = "<", .begins_call = BeginsGlmCall},
    .written = {.begin = kCallOpen,
                .spellings = kGlmSpellings,
                .end = kCallClose,
                .newline_is_optional = true,
                .parameters = &kGlmParameters},
    .past_calls = R"(
{%- for call in calls %}
  {{- '<tool_call>' ~ call.name }}
  {%- for key, value in call.arguments | items %}
    {{- '<arg_key>' ~ key ~ '</arg_key><arg_value>' ~ (value if value is string else value | tojson) ~ '</arg_value>' }}
  {%- endfor %}
  {{- '</tool_call>' }}
{%- endfor %})"};

bool BeginsMistralCall(Cursor& text, bool is_tagged, const ReplyRules& rules) {
  if (text.Take("[ ") || !is_tagged) return BeginsJsonCall(text, is_tagged, rules);
  return text.Take("{") || (IsOffered(TakeToolName(text, rules), rules) && (text.Take(" [") || text.Take(" {")));
}

// Models up to tokenizer version 7 write a list. Later ones write a name, and version 11 an id after it. The grammar
// allows all three, since a model keeps to the one that it was trained on.
constexpr std::array kMistralTags = {kMistralCalls, kMistralArguments, kMistralCallId};
constexpr std::array kMistralSpellings = {
    CallSpelling{.before_arguments = R"(("" | "[CALL_ID]" [a-zA-Z0-9]{9}) "[ARGS]")"},
    CallSpelling{.name_is_json = true,
                 .before_arguments = R"(", \"arguments\": ")",
                 .before_name = R"("{\"name\": ")",
                 .list_open = R"(("[" | " ["))",
                 .after_arguments = R"(("" | ", \"id\": \"" [a-zA-Z0-9]{9} "\"") "}")",
                 .list_separator = R"(", ")",
                 .list_close = R"("]")"}};
constexpr CallFormat kMistralFormat = {
    .id = ToolFormat::kMistral,
    .is_in_template = [](std::string_view source) { return Holds(source, kMistralCalls); },
    .open = kMistralCalls,
    .close = "]",
    .tags = kMistralTags,
    .make_reader = MakeReader<MistralCall>,
    .recovery = {.first_bytes = "[", .begins_call = BeginsMistralCall, .separators = ",}", .bare_needs_close = true},
    .written = {.begin = kMistralCalls, .spellings = kMistralSpellings},
    .past_calls = R"(
{{- '[TOOL_CALLS][' }}
{%- for call in calls %}
  {{- {'name': call.name, 'arguments': call.arguments} | tojson ~ (']' if loop.last else ', ') }}
{%- endfor %})",
    .id_length = 9};

// The recipient may follow the channel, as the model usually writes it, or the role, as the template does.
constexpr std::array kHarmonySpellings = {
    CallSpelling{.before_arguments = R"(("" | " json" | " <|constrain|>json" | "<|constrain|>json") "<|message|>")",
                 .before_name = R"("<|channel|>commentary to=functions.")"},
    CallSpelling{.before_arguments = R"("<|channel|>commentary" ("" | " json" | " <|constrain|>json") "<|message|>")",
                 .before_name = R"(" to=functions.")"}};
// HarmonyParser finds these calls, and every such template writes past ones.
constexpr CallFormat kHarmonyFormat = {
    .id = ToolFormat::kHarmony,
    .is_in_template =
        [](std::string_view source) { return Holds(source, harmony::kChannel) && Holds(source, harmony::kMessage); },
    .tags = harmony::kTags,
    .reply_ends = harmony::kReplyEnds,
    .written = {.spellings = kHarmonySpellings}};

bool BeginsGemmaCall(Cursor& text, bool is_tagged, const ReplyRules& rules) {
  return (text.Take("call:") || (is_tagged && text.Take(":"))) && IsOffered(TakeToolName(text, rules), rules) &&
         (text.Take(" {") || text.Take(" <"));
}

// After its calls, the model opens the first result.
constexpr std::array<std::string_view, 2> kGemmaReplyEnds = {"<turn|>", "<|tool_response>"};
constexpr std::array kGemmaSpellings = {CallSpelling()};
constexpr ParameterSpelling kGemmaParameters = {
    .after_key = ":", .value_end = kGemmaQuote, .closing_tag = kGemmaQuote, .is_gemma_notation = true};
constexpr CallFormat kGemmaFormat = {
    .id = ToolFormat::kGemma,
    .is_in_template = [](std::string_view source) { return Holds(source, kGemmaCallOpen); },
    .open = kGemmaCallOpen,
    .close = kGemmaCallClose,
    .tags = kGemmaTags,
    .reply_ends = kGemmaReplyEnds,
    .make_reader = MakeReader<GemmaCall>,
    .recovery = {.first_bytes = "<c", .begins_call = BeginsGemmaCall, .separators = "}"},
    .written = {.begin = "<|tool_call>call:",
                .spellings = kGemmaSpellings,
                .end = kGemmaCallClose,
                .parameters = &kGemmaParameters},
    .past_calls = R"(
{%- macro spelled(value) %}
  {%- if value is string %}
    {{- '<|"|>' ~ value ~ '<|"|>' }}
  {%- elif value is mapping %}
    {{- '{' }}
    {%- for key, part in value | dictsort %}{{ (',' if not loop.first) ~ key ~ ':' ~ spelled(part) }}{% endfor %}
    {{- '}' }}
  {%- elif value is sequence %}
    {{- '[' }}{% for part in value %}{{ (',' if not loop.first) ~ spelled(part) }}{% endfor %}{{ ']' }}
  {%- else %}
    {{- value | tojson }}
  {%- endif %}
{%- endmacro %}
{%- for call in calls %}
  {{- '<|tool_call>call:' ~ call.name ~ spelled(call.arguments) ~ '<tool_call|>' }}
{%- endfor %})"};

// In the order in which a template is searched for them.
constexpr std::array kCallFormats = {kHarmonyFormat, kGemmaFormat, kQwenXmlFormat, kGlmFormat,
                                     kHermesFormat,  kLlamaFormat, kMistralFormat};

}  // namespace

std::span<const CallFormat> CallFormats() { return kCallFormats; }

const CallFormat& CallFormatOf(ToolFormat format) {
  static constexpr CallFormat kNoCalls = {.is_tagged = false};
  const auto* found = std::ranges::find(kCallFormats, format, &CallFormat::id);
  return found == kCallFormats.end() ? kNoCalls : *found;
}

ToolFormat ToolFormatOf(std::string_view chat_template) {
  for (const CallFormat& format : kCallFormats) {
    if (format.is_in_template(chat_template)) return format.id;
  }
  return ToolFormat::kNone;
}

}  // namespace sfi
