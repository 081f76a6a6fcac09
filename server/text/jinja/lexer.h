#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace sfi::jinja {

struct Token {
  enum class Kind : uint8_t {
    kText,
    kOutputStart,  // {{
    kBlockStart,   // {%
    kTagEnd,       // }} or %}
    kName,
    kSymbol,
    kString,
    kInteger,
    kFloat,
    kEnd,
  };

  Kind kind = Kind::kEnd;
  std::string text;  // of a string, its value
  int line = 0;
};

// Drops comments, and white space as trim_blocks and lstrip_blocks do. The last token is kEnd. Throws an Error.
std::vector<Token> Tokenize(std::string_view source);

// A parser's place among the tokens.
class TokenStream {
 public:
  explicit TokenStream(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  const Token& Peek(size_t ahead = 0) const;
  const Token& Next();

  // `word` is a name or a symbol.
  bool At(std::string_view word, size_t ahead = 0) const;
  bool Accept(std::string_view word);
  void Expect(std::string_view word);
  const std::string& ExpectName();
  void ExpectTagEnd();

  [[noreturn]] void FailExpecting(const std::string& expected) const;

 private:
  std::vector<Token> tokens_;
  size_t position_ = 0;
};

}  // namespace sfi::jinja
