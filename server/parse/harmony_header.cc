#include "server/parse/harmony_header.h"

#include <algorithm>
#include <utility>

#include "server/parse/call_syntax.h"
#include "server/parse/cursor.h"

namespace sfi::harmony {
namespace {

// Recipients outside `functions` are the built-in tools, such as `python`, unless the client has offered that name.
std::string TakeFunction(Cursor& text, const ReplyRules& rules) {
  const bool is_function = text.Take("functions.");
  std::string name = TakeToolName(text, rules);
  return is_function || IsOffered(name, rules) ? name : "";
}

}  // namespace

Header ReadHeader(std::string_view text, bool is_whole, const ReplyRules& rules) {
  Header header;
  Cursor cursor(text);
  while (cursor.Take(" ") && !cursor.rest().empty()) {
    if (cursor.Take(kStart)) {
      cursor.Take(" assistant");
    } else if (cursor.Take(kChannel)) {
      header.is_analysis = cursor.Take(" analysis");
      if (!header.is_analysis && !cursor.Take(" commentary")) cursor.Take(" final");
    } else if (cursor.Take("to=")) {
      std::string function = TakeFunction(cursor, rules);
      if (header.function.empty()) header.function = std::move(function);
    } else if (cursor.Take(kConstrain)) {
      cursor.Take(" json");
    } else if (is_whole) {
      cursor = Cursor(cursor.rest().substr(1));
    } else {
      break;
    }
  }
  header.rest = cursor.rest();
  return header;
}

bool MayBeginHeader(std::string_view text) {
  Cursor cursor(text);
  cursor.Take(" ");
  const auto begins = [&](std::string_view tag) { return cursor.StartsWith(tag); };
  return begins("to=") || std::ranges::any_of(kTags, begins) || cursor.ran_out();
}

}  // namespace sfi::harmony
