#pragma once

#include <deque>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/text/jinja/limits.h"
#include "server/text/jinja/value.h"

// Filters, tests, methods and global functions: one calling convention, and a table for each.
namespace sfi::jinja {

// What one rendering owns.
struct Runtime {
  Budget budget;
  std::deque<Dict> namespaces;
  int builtin_depth = 0;  // filters can call filters
};

struct Arguments {
  List positional;
  std::vector<std::pair<std::string_view, Value>> named;
};

struct Call {
  const Builtin& builtin;
  const Value& self;  // the subject of a filter, test or method
  const Arguments& arguments;
  Runtime& runtime;

  // The builtin's parameter with this index, given by position or by name.
  const Value* Find(size_t index) const;
  const Value& Required(size_t index) const;
  Value Or(size_t index, Value fallback) const;
  bool Flag(size_t index) const;

  Value Items() const;  // `self` as a list, with a pass over it paid for
};

struct Builtin {
  std::string_view name;
  std::string_view parameters;  // their names, between spaces; "*" takes anything
  Value (*run)(const Call& call);
};

// Each returns null for an unknown name.
const Builtin* FindIn(std::span<const Builtin> table, std::string_view name);
const Builtin* FindFilter(std::string_view name);
const Builtin* FindTest(std::string_view name);
const Builtin* FindFunction(std::string_view name);
const Builtin* FindMethod(Value::Kind kind, std::string_view name);

// These throw for one.
const Builtin& RequireFilter(std::string_view name);
const Builtin& RequireTest(std::string_view name);

// Throws unless the builtin takes so many arguments by position, and these by name.
void CheckArguments(const Builtin& builtin, const Arguments& arguments);

Value Invoke(const Builtin& builtin, const Value& self, const Arguments& arguments, Runtime& runtime);

}  // namespace sfi::jinja
