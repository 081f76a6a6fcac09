#include "server/text/jinja/evaluator.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "server/text/jinja/builtins.h"
#include "server/text/jinja/format.h"
#include "server/text/jinja/operators.h"
#include "server/text/jinja/status.h"

namespace sfi::jinja {

// The template has one scope, and so has each turn of a loop, macro call and captured block. `if` has none.
struct Scope {
  std::shared_ptr<Scope> parent;
  std::vector<std::pair<std::string_view, Value>> variables;  // the names live in the program

  Value* Find(std::string_view name) {
    const auto found = std::ranges::find(variables, name, &std::pair<std::string_view, Value>::first);
    return found == variables.end() ? nullptr : &found->second;
  }

  void Set(std::string_view name, Value value) {
    Value* slot = Find(name);
    (slot != nullptr ? *slot : variables.emplace_back(name, Value()).second) = std::move(value);
  }
};

namespace {

// Makes a new scope the current one while it lives.
class ScopeGuard {
 public:
  ScopeGuard(std::shared_ptr<Scope>& current, std::shared_ptr<Scope> parent)
      : current_(current), outer_(std::exchange(current, std::make_shared<Scope>(Scope{std::move(parent)}))) {}
  ScopeGuard(const ScopeGuard&) = delete;
  ScopeGuard& operator=(const ScopeGuard&) = delete;
  ~ScopeGuard() { current_ = std::move(outer_); }

 private:
  std::shared_ptr<Scope>& current_;
  std::shared_ptr<Scope> outer_;
};

class Evaluator {
 public:
  explicit Evaluator(const Dict& variables) : variables_(variables) {}

  std::string Run(const Block& program) {
    try {
      return Capture(program);
    } catch (Error& error) {
      error.line = line_;
      throw;
    }
  }

 private:
  enum class Flow : uint8_t { kNext, kBreak, kContinue };

  std::string Capture(const Block& block) {
    const ScopeGuard guard(scope_, scope_);
    std::string out;
    Execute(block, out);
    return out;
  }

  Flow Execute(const Block& block, std::string& out) {
    const DepthGuard guard(depth_, kMaxEvaluationDepth);
    runtime_.budget.Spend(1 + block.size());
    for (const Statement& statement : block) {
      if (const Flow flow = Execute(statement, out); flow != Flow::kNext) return flow;
    }
    return Flow::kNext;
  }

  Flow Execute(const Statement& statement, std::string& out) {
    switch (statement.kind) {
      case Statement::Kind::kOutput:
        Write(ValueOf(statement), out);
        break;
      case Statement::Kind::kSet:
        Assign(statement.expressions[0], ValueOf(statement));
        break;
      case Statement::Kind::kMacro:
        scope_->Set(statement.name, Value::FromMacro({&statement, scope_}));
        break;
      case Statement::Kind::kIf:
        for (size_t i = 0; i < statement.blocks.size(); ++i) {
          if (i == statement.expressions.size() || Evaluate(statement.expressions[i]).Truthy()) {
            return Execute(statement.blocks[i], out);
          }
        }
        break;
      case Statement::Kind::kFor:
        return ExecuteFor(statement, out);
      case Statement::Kind::kBreak:
        return Flow::kBreak;
      case Statement::Kind::kContinue:
        return Flow::kContinue;
    }
    return Flow::kNext;
  }

  Value ValueOf(const Statement& statement) {
    if (!statement.blocks.empty()) captured_ = Value::String(Capture(statement.blocks[0]));
    return Evaluate(statement.expressions.back());
  }

  void Write(const Value& value, std::string& out) {
    const size_t before = out.size();
    if (value.is_string()) {
      out += value.AsString();
    } else {
      out += ToText(value);
    }
    CheckLimit(out.size(), kMaxStringBytes, "bytes of output");
    runtime_.budget.SpendBytes(out.size() - before);
  }

  Flow ExecuteFor(const Statement& loop, std::string& out) {
    const Expression& target = loop.expressions[0];
    Value items = Iterate(Evaluate(loop.expressions[1]), runtime_.budget);
    if (loop.expressions.size() > 2) {
      const ScopeGuard guard(scope_, scope_);
      List kept;
      for (const Value& item : items.AsList()) {
        Assign(target, item);
        if (Evaluate(loop.expressions[2]).Truthy()) kept.push_back(item);
      }
      items = Value::FromList(std::move(kept));
    }
    // Jinja runs `else` unless some turn reached the end of the body.
    bool finished_a_turn = false;
    for (int64_t i = 0; i < std::ssize(items.AsList()); ++i) {
      const ScopeGuard guard(scope_, scope_);
      scope_->Set("loop", Value::FromLoop(items, i));
      Assign(target, items.AsList()[i]);
      const Flow flow = Execute(loop.blocks[0], out);
      if (flow == Flow::kBreak) break;
      if (flow == Flow::kNext) finished_a_turn = true;
    }
    if (finished_a_turn || loop.blocks.size() == 1) return Flow::kNext;
    const ScopeGuard guard(scope_, scope_);
    return Execute(loop.blocks[1], out);
  }

  void Assign(const Expression& target, const Value& value) {
    if (target.kind == Expression::Kind::kVariable) return scope_->Set(target.name, value);
    if (target.kind == Expression::Kind::kAttribute) {
      return Evaluate(target.operands[0]).AsNamespace().Set(target.name, value);
    }
    const Value items = Iterate(value, runtime_.budget);
    if (items.AsList().size() != target.operands.size()) {
      Fail("expected " + std::to_string(target.operands.size()) + " values to unpack, not " +
           std::to_string(items.AsList().size()));
    }
    for (size_t i = 0; i < target.operands.size(); ++i) Assign(target.operands[i], items.AsList()[i]);
  }

  Value LookUp(const std::string& name) const {
    for (Scope* scope = scope_.get(); scope != nullptr; scope = scope->parent.get()) {
      if (const Value* found = scope->Find(name)) return *found;
    }
    if (const Value* found = variables_.Find(name)) return *found;
    const Builtin* function = FindFunction(name);
    return function != nullptr ? Value::Function(function, {}) : Value::Undefined(name);
  }

  Value Evaluate(const Expression& node) {
    using Kind = Expression::Kind;
    const DepthGuard guard(depth_, kMaxEvaluationDepth);
    runtime_.budget.Spend(1);
    line_ = node.line;
    switch (node.kind) {
      case Kind::kLiteral:
        return node.literal;
      case Kind::kVariable:
        return LookUp(node.name);
      case Kind::kCaptured:
        return std::exchange(captured_, {});
      case Kind::kAttribute:
        return GetAttribute(Evaluate(node.operands[0]), node.name);
      case Kind::kNot:
        return Value::Bool(!Evaluate(node.operands[0]).Truthy());
      case Kind::kAnd:
      case Kind::kOr: {
        Value left = Evaluate(node.operands[0]);
        if (left.Truthy() == (node.kind == Kind::kOr)) return left;
        return Evaluate(node.operands[1]);
      }
      case Kind::kConditional:
        return Evaluate(node.operands[Evaluate(node.operands[0]).Truthy() ? 1 : 2]);
      case Kind::kOperators:
        return EvaluateOperators(node);
      case Kind::kCall:
      case Kind::kBuiltin:
        return EvaluateCall(node);
      default:
        return Combine(node);
    }
  }

  // The kinds that need all their operands, and nothing else.
  Value Combine(const Expression& node) {
    using Kind = Expression::Kind;
    List values;
    values.reserve(node.operands.size());
    for (const Expression& operand : node.operands) values.push_back(Evaluate(operand));
    if (node.kind == Kind::kList) return Value::FromList(std::move(values));
    if (node.kind == Kind::kTuple) return Value::Tuple(std::move(values));
    if (node.kind == Kind::kSlice) return Slice(values[0], values[1], values[2], values[3], runtime_.budget);
    if (node.kind == Kind::kItem) {
      if (values[0].is_string()) SpendOn(values[0], runtime_.budget);
      runtime_.budget.SpendBytes(values[1].bytes());
      return GetItem(values[0], values[1]);
    }
    Dict entries;
    for (size_t i = 0; i < values.size(); i += 2) entries.Set(values[i], values[i + 1]);
    return Value::FromDict(std::move(entries));
  }

  Value EvaluateOperators(const Expression& node) {
    Value left = Evaluate(node.operands[0]);
    for (size_t i = 0;; ++i) {
      Value right = Evaluate(node.operands[i + 1]);
      Value result = Apply(node.operators[i], left, right, runtime_.budget);
      if (i + 1 == node.operators.size() || !result.Truthy()) return result;
      left = std::move(right);
    }
  }

  Value EvaluateCall(const Expression& node) {
    const Value subject = Evaluate(node.operands[0]);
    Arguments arguments;
    const size_t first_named = node.operands.size() - node.keywords.size();
    for (size_t i = 1; i < first_named; ++i) arguments.positional.push_back(Evaluate(node.operands[i]));
    for (size_t i = 0; i < node.keywords.size(); ++i) {
      arguments.named.emplace_back(node.keywords[i], Evaluate(node.operands[first_named + i]));
    }
    if (node.builtin != nullptr) return Invoke(*node.builtin, subject, arguments, runtime_);
    if (subject.kind() == Value::Kind::kMacro) return CallMacro(subject.AsMacro(), arguments);
    const auto& [function, self] = subject.AsFunction();
    return Invoke(*function, self, arguments, runtime_);
  }

  Value CallMacro(const Macro& macro, const Arguments& arguments) {
    const Statement& definition = *macro.definition;
    const std::vector<std::string>& parameters = definition.parameters;
    if (macro.scope.expired()) Fail("the macro '" + definition.name + "' is called after its block has ended");
    if (arguments.positional.size() > parameters.size()) {
      Fail("the macro '" + definition.name + "' is given too many arguments");
    }
    const ScopeGuard guard(scope_, macro.scope.lock());
    for (size_t i = 0; i < arguments.positional.size(); ++i) scope_->Set(parameters[i], arguments.positional[i]);
    for (const auto& [name, value] : arguments.named) {
      if (scope_->Find(name) != nullptr || std::ranges::count(parameters, name) == 0) {
        Fail("the macro '" + definition.name + "' cannot take the argument '" + std::string(name) + "'");
      }
      scope_->Set(name, value);
    }
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (scope_->Find(parameters[i]) == nullptr) scope_->Set(parameters[i], Evaluate(definition.expressions[i]));
    }
    return Value::String(Capture(definition.blocks[0]));
  }

  const Dict& variables_;
  Runtime runtime_;
  std::shared_ptr<Scope> scope_;
  Value captured_;
  int depth_ = 0;
  int line_ = 0;
};

}  // namespace

absl::StatusOr<std::string> Render(const Block& program, const Dict& variables) {
  return CatchErrors([&] { return Evaluator(variables).Run(program); });
}

}  // namespace sfi::jinja
