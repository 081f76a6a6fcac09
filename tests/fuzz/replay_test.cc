// The fuzz targets without libFuzzer: on their kept inputs, and on seeded mutations of those.
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <iterator>
#include <random>
#include <set>
#include <vector>

#include "absl/strings/escaping.h"
#include "tests/fuzz/targets.h"

namespace sfi::fuzz {

void PrintTo(const Target& target, std::ostream* out) { *out << target.name; }

namespace {

namespace fs = std::filesystem;

std::vector<std::string> KeptInputs(const Target& target) {
  const fs::directory_iterator folder(fs::path(SFI_FUZZ_DIR) / "inputs" / target.name);
  std::vector<std::string> inputs;
  for (const fs::path& path : std::set<fs::path>(begin(folder), end(folder))) {
    std::ifstream file(path, std::ios::binary);
    inputs.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
  }
  return inputs;
}

std::vector<std::string> Dictionary(const Target& target) {
  std::ifstream file(fs::path(SFI_FUZZ_DIR) / "dictionaries" / target.name);
  std::vector<std::string> words;
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with('"')) continue;
    EXPECT_TRUE(absl::CUnescape(line.substr(1, line.size() - 2), &words.emplace_back())) << line;
  }
  return words;
}

class FuzzTarget : public testing::TestWithParam<Target> {
 protected:
  static bool Accepts(const std::string& input) {
    try {
      return GetParam().run(input);
    } catch (const std::exception& broken) {
      ADD_FAILURE() << broken.what() << ": not so for \"" << absl::CEscape(input) << '"';
      return false;
    }
  }
};

TEST_P(FuzzTarget, HoldsOnItsInputsAndTheirMutations) {
  constexpr int kRounds = 1500;
  const std::vector<std::string> inputs = KeptInputs(GetParam());
  const std::vector<std::string> words = Dictionary(GetParam());
  ASSERT_FALSE(inputs.empty() || words.empty());
  for (const std::string& input : inputs) Accepts(input);

  std::mt19937 random(1);
  const auto piece = [&]() -> std::string {
    const std::string& other = inputs[random() % inputs.size()];
    const size_t begin = random() % (other.size() + 1);
    const std::array pieces = {std::string(), words[random() % words.size()], other.substr(begin, random() % 16),
                               std::string(1, static_cast<char>(random()))};
    return pieces[random() % pieces.size()];
  };
  int accepted = 0;
  for (int round = 0; round < kRounds && !HasFailure(); ++round) {
    std::string input = inputs[random() % inputs.size()];
    for (int edits = 1 + round % 3; edits > 0; --edits) {
      const size_t at = random() % (input.size() + 1);
      const size_t removed = random() % 3;
      input.replace(at, removed, piece());
    }
    accepted += Accepts(input) ? 1 : 0;
  }
  EXPECT_TRUE(HasFailure() || accepted > kRounds / 50) << "only " << accepted << " mutations got past the refusals";
}

INSTANTIATE_TEST_SUITE_P(Each, FuzzTarget, testing::ValuesIn(kTargets));

}  // namespace
}  // namespace sfi::fuzz
