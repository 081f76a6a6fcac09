#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string_view>

#include "server/parse/reply.h"

// One description for each format of tool calls. The parser, the grammar and the chat template's history all work
// from it. To add a format, add its ToolFormat, its description and, unless one fits, its CallReader.
namespace sfi {

class CallReader;
class Cursor;

inline constexpr std::string_view kCallOpen = "<tool_call>";
inline constexpr std::string_view kCallClose = "</tool_call>";

// How a grammar writes arguments that are not JSON, but XML elements or Gemma's notation. Strings have no escapes
// there.
struct ParameterSpelling {
  std::string_view before_key;
  std::string_view after_key;
  std::string_view before_value;  // EBNF
  std::string_view value_end;     // ends with `closing_tag`
  std::string_view closing_tag;
  std::string_view after_value;  // EBNF
  std::string_view not_in_text;  // what else a free string must not hold; may be empty
  bool is_gemma_notation = false;
};

// How a grammar writes one call. The texts are EBNF, and one that is empty writes nothing.
struct CallSpelling {
  bool name_is_json = false;
  std::string_view before_arguments;
  std::string_view before_name;
  // The rest are set if several calls share their tags, as the items of a list.
  std::string_view list_open;
  std::string_view after_arguments;
  std::string_view list_separator;
  std::string_view list_close;
};

struct CallFormat {
  ToolFormat id = ToolFormat::kNone;
  bool (*is_in_template)(std::string_view source) = nullptr;

  // For reading.
  std::string_view open;  // the tag that begins a call. Its first byte is not in it twice
  std::string_view close;
  // If not, `open` is optional, and calls are known only by being at the start of the reply.
  bool is_tagged = true;
  std::span<const std::string_view> tags;        // the parser sees these even if they are special tokens
  std::span<const std::string_view> reply_ends;  // end tokens, even if the checkpoint does not list them
  // `opening` is `open`, or empty. With `is_enforced`, a grammar holds the call to `written`. `rules` must outlive it.
  std::unique_ptr<CallReader> (*make_reader)(const ReplyRules& rules, std::string_view opening,
                                             bool is_enforced) = nullptr;

  // For recovering misplaced calls.
  struct Recovery {
    std::string_view first_bytes;  // with which such a call may begin
    // Whether a call begins here, as far as its first words tell. Prose that mentions a tag must not be held back.
    bool (*begins_call)(Cursor& text, bool is_tagged, const ReplyRules& rules) = nullptr;
    std::string_view separators;    // the bytes that may follow a call, besides whitespace and `close`
    bool bare_needs_close = false;  // a call without `open` counts only with `close`
  } recovery;

  // For enforcing schemas: calls as the models' templates write them.
  struct Written {
    std::string_view begin;  // starts with `open` if the format is tagged
    std::span<const CallSpelling> spellings;
    std::string_view end;
    std::string_view separator;
    bool newline_is_optional = false;               // before each call, and before the reasoning
    const ParameterSpelling* parameters = nullptr;  // null if the arguments are JSON
  } written;

  // For history. This Jinja template writes `calls`, each with a name and arguments, after the text `content`.
  std::string_view past_calls;
  size_t id_length = 0;  // if templates refuse the id of a call that has another length
};

// Every format but ToolFormat::kNone.
std::span<const CallFormat> CallFormats();
// That of kNone has no tags and no functions.
const CallFormat& CallFormatOf(ToolFormat format);

// The format in which a chat template writes calls, judged by its source.
ToolFormat ToolFormatOf(std::string_view chat_template);

}  // namespace sfi
