#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace sfi::jinja {

inline constexpr int kMaxSyntaxDepth = 256;       // a chain such as a + b + c is one level for each operator
inline constexpr int kMaxEvaluationDepth = 1024;  // expressions, blocks and macro calls together
inline constexpr int kMaxValueDepth = 128;
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
inline constexpr size_t kLimitDivisor = 256;  // so that an input is slow only if its work escapes the limits
#else
inline constexpr size_t kLimitDivisor = 1;
#endif
inline constexpr size_t kMaxStringBytes = (size_t{64} << 20U) / kLimitDivisor;  // the output too
inline constexpr size_t kMaxValueBytes = 4 * kMaxStringBytes;
inline constexpr int64_t kMaxRangeLength = 100'000;  // as in Jinja's sandbox
inline constexpr size_t kMaxSteps = 20'000'000 / kLimitDivisor;
inline constexpr size_t kBytesPerStep = 64;

// Never leaves server/text: CatchErrors turns it into a status.
struct Error : std::runtime_error {
  enum class Cause : uint8_t { kInvalid, kLimit, kRaised };  // kRaised: by the template's raise_exception

  explicit Error(const std::string& message, Cause why = Cause::kInvalid, int at_line = 0)
      : std::runtime_error(message), cause(why), line(at_line) {}

  Cause cause;
  int line;  // zero if unknown
};

[[noreturn]] inline void Fail(const std::string& message) { throw Error(message); }
[[noreturn]] inline void FailAt(int line, const std::string& message) {
  throw Error(message, Error::Cause::kInvalid, line);
}

inline void CheckLimit(size_t amount, size_t limit, const char* what) {
  if (amount <= limit) return;
  throw Error("over the limit of " + std::to_string(limit) + " " + what, Error::Cause::kLimit);
}

inline void CheckStringSize(size_t bytes) { CheckLimit(bytes, kMaxStringBytes, "bytes in a string"); }

// The work of one rendering.
class Budget {
 public:
  void Spend(size_t steps) { CheckLimit(spent_ += steps, kMaxSteps, "template steps"); }
  void SpendBytes(size_t bytes) { Spend(bytes / kBytesPerStep); }

 private:
  size_t spent_ = 0;
};

// Counts one level of recursion while it lives.
class DepthGuard {
 public:
  DepthGuard(int& depth, int limit) : depth_(depth) {
    CheckLimit(depth + 1, limit, "levels of nesting");
    ++depth_;
  }
  DepthGuard(const DepthGuard&) = delete;
  DepthGuard& operator=(const DepthGuard&) = delete;
  ~DepthGuard() { --depth_; }

 private:
  int& depth_;
};

}  // namespace sfi::jinja
