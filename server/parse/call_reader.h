#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/parse/reply.h"

namespace sfi {

// Where a call's text stands after a byte.
enum class CallState : uint8_t {
  kOpen,
  kClosed,     // by its closing tag
  kEnded,      // by its last brace in a format without tags, or by what follows it
  kMalformed,  // it can no longer be a call
};

// An argument in a format that writes each as an XML element.
struct XmlParameter {
  std::string key;
  std::string value;  // only ever grows, so a stream can send it
  bool is_whole = false;
};

// Collects the text of one call, a byte at a time, and finds where it ends. Each syntax has a subclass.
class CallReader {
 public:
  // What a stream needs to begin a call that is still being written.
  struct Head {
    std::string name;
    size_t json_begin = 0;  // where in text() the arguments begin, unless they are XML
    bool is_gemma_notation = false;
  };

  CallReader(const CallReader&) = delete;
  CallReader& operator=(const CallReader&) = delete;
  virtual ~CallReader() = default;

  // Must not be called once the call is over.
  CallState Push(char byte);
  // Ends a call that is still open when the reply ends. Only a model that has stopped by itself confirms a doubtful
  // end.
  void Finish(bool stopped_by_itself);

  const std::string& text() const { return text_; }
  // nullopt unless the call begins as the templates write it, with its name.
  virtual std::optional<Head> ReadHead() const = 0;
  // Null unless the arguments are XML.
  virtual const std::vector<XmlParameter>* parameters() const { return nullptr; }
  // Whether the text so far is a whole call, but for the format's closing tag.
  virtual bool IsComplete() const = 0;
  // Whether the text could as well be a record that has a name, if no tag marks it as a call.
  virtual bool MayBeData() const { return false; }

  // The rest are for a call that is over.
  // nullopt if it is malformed. Only a call of an offered tool may have slips.
  std::optional<ToolCall> Parse() const;
  // What was pushed but is not part of text(): content after the call, and then the opening of the next call.
  const std::string& text_after() const { return after_.text; }
  const std::string& next_opening() const { return after_.next_opening; }
  // Whether the next call shares this one's opening tag. next_opening() is then the start of its body.
  bool shares_tag() const { return after_.shares_tag; }

 protected:
  struct After {
    std::string text;
    std::string next_opening;
    bool shares_tag = false;
  };

  CallReader(const ReplyRules& rules, std::string_view opening) : rules_(rules), text_(opening) {}

  const ReplyRules& rules() const { return rules_; }
  CallState state() const { return state_; }
  // Takes the last bytes off text(), as the call ends.
  void GiveBack(After after);

 private:
  // `byte` is already the last of text().
  virtual CallState Read(char byte) = 0;
  virtual CallState ReadEnd(bool /*stopped_by_itself*/) { return CallState::kOpen; }
  virtual std::optional<ToolCall> ReadCall() const = 0;

  const ReplyRules& rules_;
  CallState state_ = CallState::kOpen;
  std::string text_;
  After after_;
};

}  // namespace sfi
