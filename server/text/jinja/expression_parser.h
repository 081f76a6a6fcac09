#pragma once

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "server/text/jinja/lexer.h"
#include "server/text/jinja/syntax.h"

namespace sfi::jinja {

// Recursive descent with Jinja's precedence. Throws an Error for bad syntax, and for a filter, test or method that
// is not supported.
class ExpressionParser {
 public:
  explicit ExpressionParser(TokenStream& tokens) : tokens_(tokens) {}

  Expression Parse();
  Expression ParseTuple(bool allow_conditional = true);  // `a, b` without brackets, or one expression
  Expression ParseTarget();                              // what `set` and `for` assign to
  Expression ParseFilter(Expression subject);            // after the bar
  Expression ParseFilters(Expression subject);           // any number, each after its bar
  Expression Literal(Value value) const;
  Expression Captured() const;

  // The names that were called, each with its line.
  const std::vector<std::pair<std::string, int>>& called() const { return called_; }

 private:
  using Kind = Expression::Kind;

  template <typename... Operands>
  Expression Node(Kind kind, Operands... operands) const;
  std::optional<Operator> AcceptOperator(int level);

  Expression ParseOr();
  Expression ParseAnd();
  Expression ParseNot();
  Expression ParseOperators(int level);
  Expression ParseSigned();
  Expression ParsePrimary();
  Expression ParseNumber();
  Expression ParseItems(Expression node, std::string_view closer);
  Expression ParsePostfix(Expression subject);
  Expression ParseSubscript(Expression subject);
  Expression ParseCall(Expression callee);
  Expression ParseTest(Expression subject);
  void ParseArguments(Expression& call);

  TokenStream& tokens_;
  int depth_ = 0;
  std::vector<std::pair<std::string, int>> called_;
};

}  // namespace sfi::jinja
