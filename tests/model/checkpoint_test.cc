#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kernels/cpu/bf16.h"
#include "tests/model/scratch_folder.h"
#include "worker/model/model_weights.h"
#include "worker/model/sharding.h"
#include "worker/model/tensor_list.h"
#include "worker/model/weight_index.h"

namespace sfi {
namespace {

namespace fs = std::filesystem;

struct Entry {
  std::vector<int64_t> shape;
  std::string dtype = "BF16";
  std::string bytes;
};
using Entries = std::map<std::string, Entry>;

template <typename T>
std::string BytesOf(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

std::string WithHeader(const std::string& header, const std::string& data = "") {
  return BytesOf<uint64_t>({header.size()}) + header + data;
}

std::string Serialise(const Entries& entries) {
  std::string header = R"({"__metadata__": {"format": "pt"})";
  std::string data;
  for (const auto& [name, entry] : entries) {
    absl::StrAppendFormat(&header, R"(, "%s": {"dtype": "%s", "shape": [%s], "data_offsets": [%d, %d]})", name,
                          entry.dtype, absl::StrJoin(entry.shape, ","), data.size(), data.size() + entry.bytes.size());
    data += entry.bytes;
  }
  // An odd length leaves every tensor unaligned.
  return WithHeader(header + (header.size() % 2 == 0 ? "}" : "} "), data);
}

std::vector<uint16_t> Read(const WeightTensor& tensor) {
  std::vector<uint16_t> values(tensor.size());
  ReadAsBf16(tensor, 0, values);
  return values;
}

class CheckpointTest : public testing::Test {
 protected:
  CheckpointTest() { ListEntries(); }

  void ListEntries() {
    entries_.clear();
    ModelWeights weights = RandomWeights(config_);
    for (const NamedTensor& named : ListTensors(config_, weights)) {
      entries_[named.name] = {.shape = named.shape, .bytes = BytesOf(Read(*named.tensor))};
    }
  }

  absl::StatusOr<ModelWeights> OpenSingle() {
    folder_.Write(kSingleWeightFile, Serialise(entries_));
    return Open();
  }
  absl::StatusOr<ModelWeights> Open() { return OpenCheckpoint(folder_.path(), config_); }

  void WriteShards() {
    std::map<std::string, Entries> shards;
    std::vector<std::string> members;
    for (const auto& [name, entry] : entries_) {
      const std::string file = members.size() % 2 == 0 ? "first.safetensors" : "second.safetensors";
      shards[file][name] = entry;
      members.push_back(absl::StrFormat(R"("%s": "%s")", name, file));
    }
    for (const auto& [file, entries] : shards) folder_.Write(file, Serialise(entries));
    folder_.Write(kWeightIndexFile, absl::StrCat(R"({"weight_map": {)", absl::StrJoin(members, ","), "}}"));
  }

  void ExpectHoldsTheEntries(absl::StatusOr<ModelWeights> weights) {
    ASSERT_TRUE(weights.ok()) << weights.status();
    for (const NamedTensor& named : ListTensors(config_, *weights)) {
      EXPECT_TRUE(BytesOf(Read(*named.tensor)) == entries_.at(named.name).bytes) << named.name;
    }
  }

  static void ExpectRefused(const absl::StatusOr<ModelWeights>& weights, const std::vector<std::string>& parts) {
    for (const std::string& part : parts) {
      EXPECT_NE(weights.status().message().find(part), std::string::npos) << part << " in " << weights.status();
    }
  }

  ModelConfig config_{.architecture = "Qwen3ForCausalLM",
                      .layers = std::vector<LayerSpec>(2, {.qk_norm = true}),
                      .hidden_size = 8,
                      .intermediate_size = 16,
                      .num_heads = 2,
                      .num_kv_heads = 1,
                      .head_dim = 64,
                      .vocab_size = 11};
  Entries entries_;
  ScratchFolder folder_;
};

TEST_F(CheckpointTest, LoadsASingleFile) { ExpectHoldsTheEntries(OpenSingle()); }

TEST_F(CheckpointTest, FollowsOnlyTheIndexAndSymlinks) {
  WriteShards();
  folder_.Write("consolidated.safetensors", "junk");
  folder_.Write(kSingleWeightFile, "junk");
  fs::rename(folder_.path() / "first.safetensors", folder_.path() / "a blob");
  fs::create_symlink("a blob", folder_.path() / "first.safetensors");
  ExpectHoldsTheEntries(Open());
}

TEST_F(CheckpointTest, TiedEmbeddingsNeedNoHeadAndUntiedOnesDo) {
  config_.tied_embeddings = true;
  EXPECT_EQ(OpenSingle().value().lm_head.size(), 0);
  entries_.erase(kLmHeadName);
  ExpectHoldsTheEntries(OpenSingle());
  config_.tied_embeddings = false;
  ExpectRefused(OpenSingle(), {"lm_head.weight is missing", "tie_word_embeddings"});
}

TEST_F(CheckpointTest, NamesTheBadShard) {
  WriteShards();
  const std::string whole = Serialise(entries_);
  const std::vector<std::pair<std::string, std::string>> cases = {
      {whole.substr(0, whole.size() - 1), "cut off"},
      {whole.substr(0, 100), "cut off"},
      {whole.substr(0, 3), "cut off"},
      {"", "empty"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n", "Git LFS pointer"},
      {"<html>Not found</html>", "not a safetensors file"},
      {WithHeader("[]"), "not a JSON object"},
      {WithHeader(R"({"x": 1})"), "malformed"},
      {WithHeader(R"({"x": {"dtype": "F32", "shape": [-1], "data_offsets": [0, 0]}})"), "malformed"},
      {WithHeader(R"({"x": {"dtype": "F32", "shape": [1], "data_offsets": [4, 0]}})", "abcd"), "malformed"},
      {WithHeader(R"({"x": {"dtype": "F32", "shape": [1], "data_offsets": [0, 18446744073709551615]}})"), "malformed"},
      {Serialise({}), "but it is missing"},
  };
  for (const auto& [contents, cause] : cases) {
    folder_.Write("second.safetensors", contents);
    ExpectRefused(Open(), {"second.safetensors", cause});
  }
  fs::remove(folder_.path() / "second.safetensors");
  ExpectRefused(Open(), {"second.safetensors", "No such file"});
  fs::create_directory(folder_.path() / "second.safetensors");
  ExpectRefused(Open(), {"second.safetensors", "not a regular file"});
}

TEST_F(CheckpointTest, AFolderWithoutWeightsSaysWhatItLacks) { ExpectRefused(Open(), {kSingleWeightFile}); }

TEST_F(CheckpointTest, RefusesTensorsByName) {
  const std::string name = "model.layers.1.mlp.up_proj.weight";
  const Entry good = entries_[name];
  entries_[name].shape = {8, 16};
  ExpectRefused(OpenSingle(), {name, "[8, 16]", "[16, 8]"});
  entries_[name] = {good.shape, "F8_E4M3", good.bytes};
  ExpectRefused(OpenSingle(), {name, "F8_E4M3"});
  entries_[name] = {good.shape, "F32", good.bytes};
  ExpectRefused(OpenSingle(), {name, "need 512"});
  entries_.erase(name);
  ExpectRefused(OpenSingle(), {name, "missing"});

  entries_[name] = entries_["model.layers.0.self_attn.rotary_emb.inv_freq"] = good;
  EXPECT_TRUE(OpenSingle().ok());
  entries_["model.layers.0.self_attn.o_proj.bias"] = good;
  ExpectRefused(OpenSingle(), {"model.layers.0.self_attn.o_proj.bias"});
}

TEST_F(CheckpointTest, RoundsOtherFloatTypesToBf16) {
  const std::vector<float> values = {1, -2, 65504, 0x1p-24F, 0x1.ff8p-15F, 1 + 0x3p-8F, -0.0F, INFINITY};
  entries_["model.norm.weight"] = {{8}, "F32", BytesOf(values)};
  entries_["model.layers.0.input_layernorm.weight"] = {
      {8}, "F16", BytesOf<uint16_t>({0x3C00, 0xC000, 0x7BFF, 0x0001, 0x03FF, 0x3C0C, 0x8000, 0x7C00})};
  const ModelWeights weights = OpenSingle().value();
  const std::vector<uint16_t> expected = {0x3F80, 0xC000, 0x4780, 0x3380, 0x3880, 0x3F82, 0x8000, 0x7F80};
  EXPECT_EQ(Read(weights.final_norm), expected);
  EXPECT_EQ(Read(weights.layers[0].attention_norm), expected);
}

TEST_F(CheckpointTest, RandomWeightsHaveTheUsualSpread) {
  const ModelWeights weights = RandomWeights(config_);
  EXPECT_EQ(weights.NumElements(), 2 * 11 * 8 + 8 + 2 * (2 * 8 + 2 * 64 + 6 * 64 * 8 + 3 * 16 * 8));
  EXPECT_NE(Read(weights.layers[0].query), Read(weights.layers[1].query));
  double squares = 0;
  for (const uint16_t bits : Read(weights.layers[0].query)) squares += std::pow(Bf16ToFloat(bits), 2);
  EXPECT_NEAR(std::sqrt(squares / 1024), 0.02, 0.002);
  for (const uint16_t bits : Read(weights.layers[0].key_norm)) EXPECT_NEAR(Bf16ToFloat(bits), 1, 0.04);
}

// One layer of two experts in FP8, with random codes and a different scale for every block.
class Fp8CheckpointTest : public CheckpointTest {
 protected:
  void Build(int32_t width) {
    config_.layers = {{.qk_norm = true, .has_experts = true}};
    config_.hidden_size = 136;
    config_.num_heads = 8;
    config_.num_kv_heads = 4;
    config_.experts = {.count = 2, .per_token = 1, .intermediate_size = width};
    config_.quantization = {.scheme = {QuantFormat::kFp8}, .method = "fp8"};
    ListEntries();
    ModelWeights weights;
    std::mt19937 random(width);
    for (const NamedTensor& named : ListTensors(config_, weights)) {
      if (!named.may_be_quantized) continue;
      std::vector<Fp8> codes(named.tensor->size());
      for (Fp8& code : codes) code = random() % 0x7F + random() % 2 * 0x80;
      const std::vector blocks = {CeilDiv<int64_t>(named.shape[0], 128), CeilDiv<int64_t>(named.shape[1], 128)};
      std::vector<float> scales(blocks[0] * blocks[1]);
      for (float& scale : scales) scale = std::uniform_real_distribution<float>(1e-4F, 1e-3F)(random);
      entries_[named.name] = {named.shape, "F8_E4M3", BytesOf(codes)};
      entries_[named.name + "_scale_inv"] = {blocks, "F32", BytesOf(scales)};
    }
  }

  // Moves the experts' tensors with these names into one.
  void Fuse(const std::string& fused_name, const std::vector<std::string>& names) {
    Entry fused;
    for (const char* expert : {"0.", "1."}) {
      for (const std::string& name : names) {
        const Entry part = entries_.extract(absl::StrCat(kExperts, expert, name)).mapped();
        fused = {{2, part.shape[0] * std::ssize(names), part.shape[1]}, part.dtype, fused.bytes + part.bytes};
      }
    }
    entries_[kExperts + fused_name] = fused;
  }

  // Counts the elements that differ, as FP8 with scales or as bf16, from those of the entry at this corner.
  static int64_t Mismatches(const WeightTensor& share, const Entries& entries, const std::string& name, int64_t top,
                            int64_t left) {
    const Entry& stored = entries.at(name);
    const Entry& blocks = entries.at(name + "_scale_inv");
    std::vector<Fp8> codes(share.size());
    ReadAsFp8(share, 0, std::span(codes).first(201));
    ReadAsFp8(share, 201, std::span(codes).subspan(201));
    const BlockScales scales = ReadScales(share);
    const std::vector<uint16_t> rounded = Read(share);
    int64_t count = 0;
    for (int64_t i = 0; i < share.size(); ++i) {
      const int64_t row = top + i / share.columns;
      const int64_t column = left + i % share.columns;
      const auto code = static_cast<Fp8>(stored.bytes.at(row * stored.shape[1] + column));
      float scale = 0;
      blocks.bytes.copy(reinterpret_cast<char*>(&scale), 4, 4 * (row / 128 * blocks.shape[1] + column / 128));
      count += codes[i] != code || scales.At(row - top, column - left) != scale ||
               rounded[i] != FloatToBf16(DecodeFp8(code) * scale);
    }
    return count;
  }

  void ExpectSharesOf192(int32_t ranks, const Entries& entries) {
    const ModelWeights whole = OpenSingle().value();
    const std::string expert = absl::StrCat(kExperts, "1.");
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const ModelWeights own = ShardWeights(config_, whole, rank, ranks);
      const MlpWeights& mlp = own.layers[0].mlps[1];
      const auto [gate, up, down] = std::tie(mlp.gate, mlp.up, mlp.down);
      ASSERT_TRUE(gate.rows == 192 && up.rows == 192 && down.columns == 192);
      EXPECT_EQ(ReadScales(down).block_columns, rank % 2 == 0 ? 128 : 64);
      EXPECT_EQ(Mismatches(gate, entries, expert + "gate_proj.weight", 192 * rank, 0), 0) << rank;
      EXPECT_EQ(Mismatches(up, entries, expert + "up_proj.weight", 192 * rank, 0), 0) << rank;
      EXPECT_EQ(Mismatches(down, entries, expert + "down_proj.weight", 0, 192 * rank), 0) << rank;
      EXPECT_EQ(
          Mismatches(own.layers[0].key, entries, "model.layers.0.self_attn.k_proj.weight", rank * 4 / ranks * 64, 0),
          0);
    }
  }

  static constexpr char kExperts[] = "model.layers.0.mlp.experts.";
};

TEST_F(Fp8CheckpointTest, SharesCutThroughScaleBlocksInBothLayouts) {
  for (const int32_t ranks : {4, 8}) {
    Build(192 * ranks);
    const Entries separate = entries_;
    ExpectSharesOf192(ranks, separate);
    for (const std::string suffix : {"", "_scale_inv"}) {
      Fuse("gate_up_proj" + suffix, {"gate_proj.weight" + suffix, "up_proj.weight" + suffix});
      Fuse("down_proj" + suffix, {"down_proj.weight" + suffix});
    }
    ExpectSharesOf192(ranks, separate);
  }
}

TEST_F(Fp8CheckpointTest, RefusesScalesAndExpertsByName) {
  Build(256);
  const Entries good = entries_;
  const std::string name = absl::StrCat(kExperts, "1.up_proj.weight");
  const std::string scales = name + "_scale_inv";
  const auto expect_refused = [&](const std::vector<std::string>& parts) {
    ExpectRefused(OpenSingle(), parts);
    entries_ = good;
  };
  entries_.erase(scales);
  expect_refused({scales, "missing"});
  entries_[scales].shape = {4};
  expect_refused({scales, "[4]", "[2, 2]"});
  entries_[scales].dtype = "F8_E8M0";
  expect_refused({scales, "F8_E8M0"});
  entries_[name].dtype = "F8_E5M2";
  expect_refused({name, "F8_E5M2"});
  entries_[name] = {{256, 136}, "BF16", good.at(name).bytes + good.at(name).bytes};
  expect_refused({scales, "no part of"});
  entries_["model.layers.0.mlp.gate.weight"].dtype = "F8_E4M3";
  expect_refused({"mlp.gate.weight", "F8_E4M3"});
  entries_.erase(name);
  expect_refused({name, "missing"});
  Fuse("down_proj", {"down_proj.weight"});
  entries_[absl::StrCat(kExperts, "down_proj")].shape = {2, 256, 136};
  expect_refused({"experts.down_proj", "[2, 256, 136]", "[2, 136, 256]"});
}

TEST_F(Fp8CheckpointTest, RandomFp8StandsForTheSameValuesInBothForms) {
  Build(256);
  const WeightTensor share = ShardWeights(config_, RandomWeights(config_), 1, 4).layers[0].mlps[0].down;
  std::vector<Fp8> codes(share.size());
  ReadAsFp8(share, 0, codes);
  const float scale = ReadScales(share).At(135, 63);
  const std::vector<uint16_t> rounded = Read(share);
  double squares = 0;
  for (int64_t i = 0; i < share.size(); ++i) {
    ASSERT_EQ(Bf16ToFloat(rounded[i]), DecodeFp8(codes[i]) * scale);
    squares += std::pow(Bf16ToFloat(rounded[i]), 2);
  }
  EXPECT_NEAR(std::sqrt(squares / static_cast<double>(share.size())), 0.02, 0.002);
}

TEST(WeightIndexTest, ListsEachFileOnceAndNoneOutsideTheFolder) {
  EXPECT_EQ(ParseWeightIndex(R"({"weight_map": {"x": "b", "y": "sub/a", "z": "b"}})").value().files,
            (std::vector<std::string>{"b", "sub/a"}));
  for (const char* file : {R"("../a")", R"("a/../../b")", R"("/a")", R"("")", R"("a\u0000b")", "7"}) {
    EXPECT_FALSE(ParseWeightIndex(absl::StrCat(R"({"weight_map": {"x": )", file, "}}")).ok()) << file;
  }
  for (const char* text : {"", "[]", "{}", R"({"weight_map": {}})"}) EXPECT_FALSE(ParseWeightIndex(text).ok()) << text;
}

}  // namespace
}  // namespace sfi
