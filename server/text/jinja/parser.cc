#include "server/text/jinja/parser.h"

#include <algorithm>
#include <initializer_list>
#include <set>
#include <utility>

#include "common/status_macros.h"
#include "server/text/jinja/builtins.h"
#include "server/text/jinja/expression_parser.h"
#include "server/text/jinja/status.h"
#include "server/text/utf8.h"

namespace sfi::jinja {
namespace {

using Kind = Statement::Kind;

class Parser {
 public:
  explicit Parser(std::string_view source) : tokens_(Tokenize(source)) {}

  Block Run() {
    try {
      Block block = ParseBlock({});
      for (const auto& [name, line] : expressions_.called()) {
        if (!assigned_.contains(name) && FindFunction(name) == nullptr) {
          FailAt(line, "the function '" + name + "' is not supported");
        }
      }
      return block;
    } catch (Error& error) {
      if (error.line == 0) error.line = tokens_.Peek().line;
      throw;
    }
  }

 private:
  // Stops before the name of one of the tags `ends`; with none, at the end of the template.
  Block ParseBlock(std::initializer_list<std::string_view> ends) {
    const DepthGuard guard(depth_, kMaxSyntaxDepth);
    Block block;
    while (tokens_.Peek().kind != Token::Kind::kEnd) {
      const Token& token = tokens_.Next();
      if (token.kind == Token::Kind::kText) {
        block.emplace_back().expressions.push_back(expressions_.Literal(Value::String(token.text)));
        continue;
      }
      if (token.kind == Token::Kind::kOutputStart) {
        block.emplace_back().expressions.push_back(expressions_.ParseTuple());
      } else if (std::ranges::any_of(ends, [&](std::string_view end) { return tokens_.At(end); })) {
        return block;
      } else {
        block.push_back(ParseStatement());
      }
      tokens_.ExpectTagEnd();
    }
    if (!std::empty(ends)) tokens_.FailExpecting("{% " + std::string(*std::rbegin(ends)) + " %}");
    return block;
  }

  // The rest of the opening tag, and the block after it.
  Block ParseBody(std::initializer_list<std::string_view> ends) {
    tokens_.ExpectTagEnd();
    return ParseBlock(ends);
  }

  // The body of a tag whose text is captured, which break and continue cannot leave.
  void ParseCapturedBody(Statement& statement, std::string_view end) {
    const bool was_in_loop = std::exchange(in_loop_, false);
    statement.blocks.push_back(ParseBody({end}));
    in_loop_ = was_in_loop;
    tokens_.Expect(end);
  }

  Statement ParseStatement() {
    const std::string& tag = tokens_.ExpectName();
    if (tag == "if") return ParseIf();
    if (tag == "for") return ParseFor();
    if (tag == "set") return ParseSet();
    if (tag == "macro") return ParseMacro();
    if (tag == "break" || tag == "continue") {
      if (!in_loop_) Fail("'" + tag + "' is outside a loop");
      return {.kind = tag == "break" ? Kind::kBreak : Kind::kContinue};
    }
    if (tag != "filter" && tag != "generation") {
      const bool closes = tag.starts_with("end") || tag == "else" || tag == "elif";
      Fail("the tag '" + tag + (closes ? "' is out of place" : "' is not supported"));
    }
    Statement output;
    Expression text = expressions_.Captured();
    if (tag == "filter") text = expressions_.ParseFilters(expressions_.ParseFilter(std::move(text)));
    output.expressions.push_back(std::move(text));
    ParseCapturedBody(output, "end" + tag);
    return output;
  }

  Statement ParseIf() {
    Statement statement{.kind = Kind::kIf};
    do {
      statement.expressions.push_back(expressions_.ParseTuple(/*allow_conditional=*/false));
      statement.blocks.push_back(ParseBody({"elif", "else", "endif"}));
    } while (tokens_.Accept("elif"));
    ParseElse(statement, "endif");
    return statement;
  }

  void ParseElse(Statement& statement, std::string_view end) {
    if (tokens_.Accept("else")) statement.blocks.push_back(ParseBody({end}));
    tokens_.Expect(end);
  }

  Statement ParseFor() {
    Statement statement{.kind = Kind::kFor};
    ParseTarget(statement);
    tokens_.Expect("in");
    statement.expressions.push_back(expressions_.ParseTuple(/*allow_conditional=*/false));
    if (tokens_.Accept("if")) statement.expressions.push_back(expressions_.Parse());
    if (tokens_.At("recursive")) Fail("a recursive loop is not supported");
    const bool was_in_loop = std::exchange(in_loop_, true);
    statement.blocks.push_back(ParseBody({"else", "endfor"}));
    in_loop_ = was_in_loop;
    ParseElse(statement, "endfor");
    return statement;
  }

  Statement ParseSet() {
    Statement statement{.kind = Kind::kSet};
    ParseTarget(statement);
    if (tokens_.Accept("=")) {
      statement.expressions.push_back(expressions_.ParseTuple());
    } else {
      statement.expressions.push_back(expressions_.ParseFilters(expressions_.Captured()));
      ParseCapturedBody(statement, "endset");
    }
    return statement;
  }

  void ParseTarget(Statement& statement) {
    assigned_.insert(statement.expressions.emplace_back(expressions_.ParseTarget()).name);
  }

  Statement ParseMacro() {
    Statement statement{.kind = Kind::kMacro, .name = tokens_.ExpectName()};
    assigned_.insert(statement.name);
    tokens_.Expect("(");
    while (!tokens_.At(")")) {
      const std::string& name = statement.parameters.emplace_back(tokens_.ExpectName());
      assigned_.insert(name);
      statement.expressions.push_back(tokens_.Accept("=") ? expressions_.Parse()
                                                          : expressions_.Literal(Value::Undefined(name)));
      if (!tokens_.Accept(",")) break;
    }
    tokens_.Expect(")");
    ParseCapturedBody(statement, "endmacro");
    return statement;
  }

  TokenStream tokens_;
  ExpressionParser expressions_{tokens_};
  int depth_ = 0;
  bool in_loop_ = false;
  std::set<std::string> assigned_;  // names that could hold a macro
};

}  // namespace

absl::StatusOr<Block> Parse(std::string_view source) {
  SFI_RETURN_IF_ERROR(ValidateUtf8(source, "the text"));
  return CatchErrors([&] { return Parser(source).Run(); });
}

}  // namespace sfi::jinja
