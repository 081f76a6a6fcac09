#include "worker/model/quantization_config.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "worker/model/module_set.h"

namespace sfi {
namespace {

absl::StatusOr<Quantization> ReadMethod(const char* method, const std::string& members) {
  nlohmann::json config = {{"quantization_config", nlohmann::json::parse("{" + members + "}")}};
  config["quantization_config"]["quant_method"] = method;
  return ReadQuantization(ConfigFields(&config, ""));
}

constexpr char kCompressed[] = "compressed-tensors";

std::string OneGroup(const char* format, const char* weights) {
  return absl::StrCat(R"("format": ")", format, R"(", "config_groups": {"a": {"weights": {)", weights, "}}}");
}

TEST(QuantizationConfigTest, ReadsEachToolsNamesAndDefaults) {
  const auto scheme = [](const char* method, const std::string& members) {
    return ReadMethod(method, members).value().scheme;
  };
  using enum QuantFormat;
  EXPECT_EQ(scheme("awq", R"("w_bit": 4, "q_group_size": 64)"), (QuantScheme{kAwq, 1, 64, true}));
  EXPECT_EQ(scheme("gptq", ""), (QuantScheme{kGptq, 1, 128}));
  EXPECT_EQ(scheme("gptq", R"("format": "gptq_v2", "sym": false)"), (QuantScheme{kGptqV2, 1, 128, true}));
  EXPECT_EQ(scheme("fp8", R"("activation_scheme": "static")"), (QuantScheme{kFp8, kWholeAxis, kWholeAxis}));
  EXPECT_EQ(scheme(kCompressed, OneGroup("pack-quantized", R"("num_bits": 4, "group_size": 32, "actorder": "weight")")),
            (QuantScheme{kPackQuantized, 1, 32}));
  EXPECT_TRUE(scheme("gptq", R"("desc_act": true)").act_order);
  EXPECT_FALSE(scheme("gptq", R"("desc_act": true, "static_groups": true)").act_order);
  EXPECT_FALSE(scheme("gptq", R"("desc_act": true, "group_size": -1)").act_order);
}

TEST(QuantizationConfigTest, RefusesByName) {
  const std::vector<std::tuple<const char*, std::string, const char*>> cases = {
      {"bitsandbytes", "", "quantised with bitsandbytes"},
      {"fp8", R"("fmt": "e5m2")", "e5m2"},
      {"fp8", R"("weight_block_size": [1, 32])", "weight_block_size other than"},
      {"fp8", R"("modules_to_not_convert": "lm_head")", "modules_to_not_convert must be a list"},
      {"awq", R"("version": "GEMV")", "version GEMV"},
      {"awq", R"("backend": "llm-awq")", "llm-awq"},
      {"awq", R"("zero_point": false)", "without a zero_point"},
      {"awq", R"("group_size": 0)", "group_size must be"},
      {"gptq", R"("bits": 8)", "gptq at 8 bits"},
      {"gptq", R"("group_size": 8)", "in groups of 8"},
      {"gptq", R"("checkpoint_format": "marlin")", "format marlin"},
      {"gptq", R"("pack_dtype": "int16")", "pack_dtype int16"},
      {"gptq", R"("lm_head": true)", "lm_head"},
      {"gptq", R"("dynamic": {"+:.*gate": {"bits": 8}})", "dynamic settings"},
      {"gptq", R"("dynamic": {"-:(": {}})", "( is not a valid regular expression"},
      {kCompressed, "", "without config_groups"},
      {kCompressed, R"("config_groups": {"W4A16": ["Linear"]})", "W4A16 must be an object"},
      {kCompressed, R"("transform_config": {"config_groups": {}})", "transform_config"},
      {kCompressed, R"("sparsity_config": {"format": "sparse-24-bitmask"})", "sparse-24-bitmask"},
      {kCompressed, OneGroup("int-quantized", R"("num_bits": 8)"), "int8 in the format int-quantized"},
      {kCompressed, OneGroup("nvfp4-pack-quantized", R"("num_bits": 4, "type": "float")"), "float4"},
      {kCompressed, OneGroup("pack-quantized", R"("num_bits": 4)"), "the strategy tensor"},
      {kCompressed, OneGroup("float-quantized", R"("type": "float", "group_size": 32)"), "the strategy group"},
      {kCompressed, OneGroup("float-quantized", R"("type": "float", "strategy": "block")"), "block_structure"},
      {kCompressed,
       R"("format": "pack-quantized", "config_groups": {"a": {"weights": {"num_bits": 4, "group_size": 32}},
                                                                    "b": {"weights": {"num_bits": 4, "group_size": 64}}})",
       "weights differ"},
  };
  for (const auto& [method, members, cause] : cases) {
    const absl::Status status = ReadMethod(method, members).status();
    EXPECT_TRUE(absl::IsInvalidArgument(status)) << members;
    EXPECT_THAT(std::string(status.message()), testing::HasSubstr(cause));
  }
}

TEST(ModuleSetTest, TakesRunsOfWholePartsAndPatterns) {
  const ModuleSet set =
      ModuleSet::Of({"model.layers.1.", "mlp.gate", "shared_experts", "re:.*[kv]_proj$", "re:layers"}).value();
  for (const char* name :
       {"model.layers.1.mlp.up_proj", "model.layers.0.mlp.gate", "a.shared_experts.up_proj", "a.k_proj"}) {
    EXPECT_TRUE(set.Contains(name)) << name;
  }
  for (const char* name : {"model.layers.10.mlp.up_proj", "model.layers.0.mlp.gate_proj", "a.q_proj", ""}) {
    EXPECT_FALSE(set.Contains(name)) << name;
  }
}

}  // namespace
}  // namespace sfi
