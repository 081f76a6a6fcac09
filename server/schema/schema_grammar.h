#pragma once

#include <map>
#include <string>

#include "server/schema/budget.h"
#include "server/schema/numbers.h"
#include "server/schema/schema.h"
#include "server/schema/text_rules.h"

namespace sfi::schema {

enum class Layout {
  kJson,
  kJsonArguments,   // only objects
  kXmlArguments,    // an object as an XML element for each member
  kXmlValue,        // a string as it is, or else JSON, and then the element's closing tag
  kGemmaArguments,  // only objects
  kGemmaValue,      // see gemma_notation.h. As in Gemma's templates, keys are sorted and there is no whitespace
};

// Writes schemas as one EBNF grammar. No valid value is masked, but that keys come in the schema's order, an object
// that lists its properties gets no others unless it says so, and whitespace is bounded. What a grammar cannot hold, or
// what would be too costly to compile, is left out, so the output must also be validated.
class SchemaGrammar {
 public:
  // The layouts other than JSON's need their `spelling`.
  explicit SchemaGrammar(const ParameterSpelling* spelling = nullptr);

  Layout arguments_layout() const { return arguments_layout_; }

  // For reading the schemas, within the same budget.
  Patterns& patterns() { return patterns_; }
  // For joining their rules into a grammar.
  Rules& rules() { return rules_; }

  // Gives the name of the schema's rule. Empty if no value fits it.
  std::string Add(const Schema& schema, Layout layout);
  // The rule for any value.
  const std::string& any(Layout layout) const { return any_.at(layout); }

  // A keyword that was left out, if any was. `oneOf` does not count.
  const std::string& omission() const { return omission_; }

 private:
  class Writer;

  Budget budget_{40'000'000};
  Patterns patterns_{budget_};
  ParameterSpelling spelling_;
  Layout arguments_layout_;
  Rules rules_;
  TextRules texts_;
  std::string gap_;  // whitespace between JSON's tokens
  std::map<Layout, std::string> any_;
  std::map<NumberRange, std::string> numbers_;  // zod gives the same long bounds to every integer
  std::string omission_;
};

}  // namespace sfi::schema
