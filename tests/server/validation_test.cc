#include "server/core/validation.h"

#include <gtest/gtest.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "server/core/api_keys.h"
#include "server/parse/json_input.h"
#include "tests/server/toy_model.h"

namespace sfi {
namespace {

using Request = GenerationRequest;
using Ids = std::vector<int32_t>;

Request TextRequest() { return {.prompt = {.content = "hi"}}; }

SharedJson Json(const char* text) {
  return std::make_shared<const nlohmann::ordered_json>(nlohmann::ordered_json::parse(text));
}

Request ChatRequest(SharedJson kwargs = nullptr) {
  const SharedJson messages = Json(R"([{"role": "user", "content": "hi"}])");
  return {.prompt = {.content = ChatPrompt{.messages = messages, .template_kwargs = std::move(kwargs)}}};
}

void ExpectError(const absl::Status& status, absl::StatusCode code, const char* words) {
  EXPECT_TRUE(status.code() == code && absl::StrContains(status.message(), words)) << words << " / " << status;
}

TEST(Validate, NamesTheFieldAtFault) {
  const std::vector<std::pair<const char*, void (*)(Request&)>> cases = {
      {"temperature", [](Request& r) { r.sampling.temperature = NAN; }},
      {"temperature", [](Request& r) { r.sampling.temperature = INFINITY; }},
      {"temperature", [](Request& r) { r.sampling.temperature = -1; }},
      {"top_k", [](Request& r) { r.sampling.top_k = -2; }},
      {"top_p", [](Request& r) { r.sampling.top_p = -0.1F; }},
      {"top_p", [](Request& r) { r.sampling.top_p = NAN; }},
      {"min_p", [](Request& r) { r.sampling.min_p = NAN; }},
      {"repetition_penalty", [](Request& r) { r.sampling.repetition_penalty = 0; }},
      {"presence_penalty", [](Request& r) { r.sampling.presence_penalty = 2.5F; }},
      {"frequency_penalty", [](Request& r) { r.sampling.frequency_penalty = NAN; }},
      {"top_logprobs", [](Request& r) { r.top_logprobs = kMaxTopLogprobs + 1; }},
      {"top_logprobs", [](Request& r) { r.top_logprobs = -1; }},
      {"logit_bias",
       [](Request& r) {
         r.logit_biases = {{kToyVocabulary, 1}};
       }},
      {"logit_bias[3]",
       [](Request& r) {
         r.logit_biases = {{3, NAN}};
       }},
      {"twice", [](Request& r) { r.logit_biases.resize(2); }},
      {"logit_bias has 1025", [](Request& r) { r.logit_biases.resize(kMaxLogitBiases + 1); }},
      {"stop.token_ids", [](Request& r) { r.stop_tokens = {-1}; }},
      {"end tokens",
       [](Request& r) {
         for (int32_t id = 0; id < kMaxStopTokens; ++id) r.stop_tokens.push_back(id);
       }},
      {"stop.strings[1]",
       [](Request& r) {
         r.stop_strings = {"a", ""};
       }},
      {"stop.strings[0]", [](Request& r) { r.stop_strings = {"\xff"}; }},
      {"stop.strings[0]", [](Request& r) { r.stop_strings = {std::string(kMaxStopStringBytes + 1, 'a')}; }},
      {"stop.strings has", [](Request& r) { r.stop_strings.resize(kMaxStopStrings + 1, "a"); }},
      {"cache_salt", [](Request& r) { r.cache_salt.resize(kMaxCacheSaltBytes + 1); }},
      {"forced_token_ids", [](Request& r) { r.forced_tokens = {kToyVocabulary}; }},
      {"forced_token_ids", [](Request& r) { r.forced_tokens.resize(kToyContext); }},
      {"max_tokens", [](Request& r) { r.max_tokens = 0; }},
      {"min_tokens", [](Request& r) { r.min_tokens = -1; }},
      {"min_tokens", [](Request& r) { r.min_tokens = kToyContext; }},
      {"sfi_policy 'a\\nb' is not one of dense, exact, fast, paper", [](Request& r) { r.policy = "a\nb"; }},
      {"no prompt", [](Request& r) { r.prompt = {}; }},
      {"prompt is empty", [](Request& r) { r.prompt.content = Ids{}; }},
      {"prompt has the token id 2000 at index 1",
       [](Request& r) {
         r.prompt.content = Ids{1, kToyVocabulary};
       }},
      {"UTF-8", [](Request& r) { r.prompt.content = "\xc3"; }},
      {"messages", [](Request& r) { r.prompt.content = ChatPrompt{}; }},
      {"This model's maximum context length is 100", [](Request& r) { r.prompt.content = Ids(kToyContext); }},
      {"requested 2147483650 tokens", [](Request& r) { r.max_tokens = INT32_MAX; }},
  };
  const ServedModel model = ToyModel();
  for (const auto& [words, spoil] : cases) {
    Request request = TextRequest();
    spoil(request);
    ExpectError(Validate(request, model).status(), absl::StatusCode::kInvalidArgument, words);
  }
}

TEST(Validate, FillsInDefaults) {
  ServedModel model = ToyModel();
  const TokenRequest work = Validate(TextRequest(), model).value().work;
  EXPECT_EQ(work.sampling.temperature, 0.5F);
  EXPECT_EQ(work.sampling.top_k, 20);
  EXPECT_EQ(work.max_tokens, kToyContext - 3);
  EXPECT_EQ(work.stop_tokens, Ids{kToyEos});
  EXPECT_EQ(work.policy, kExactPolicy);
  EXPECT_NE(work.sampling.seed, Validate(TextRequest(), model).value().work.sampling.seed);
  model.defaults.max_tokens = 7;
  EXPECT_EQ(Validate(TextRequest(), model).value().work.max_tokens, 7);
}

TEST(Validate, ChoicesBeatDefaults) {
  const ServedModel model = ToyModel();
  const Request request{.model = "alias",
                        .prompt = {.content = "hi"},
                        .sampling = {.temperature = 1e-30F, .top_k = -1},
                        .seed = 0,
                        .max_tokens = kToyContext - 3,
                        .stop_tokens = {9, 5, 9},
                        .ignore_eos = true,
                        .policy = "paper"};
  const ValidRequest valid = Validate(request, model).value();
  EXPECT_EQ(valid.work.sampling, SamplingParams{.temperature = 0});
  EXPECT_EQ(valid.work.stop_tokens, (Ids{5, 9}));
  EXPECT_EQ(valid.work.policy, kPaperPolicy);
  EXPECT_EQ(model.PolicyNames()[valid.policy_index], "paper");
}

TEST(Validate, TheReciprocalOfATemperatureIsANormalNumber) {
  Request request = TextRequest();
  request.sampling.temperature = 3e38F;
  const float temperature = Validate(request, ToyModel()).value().work.sampling.temperature;
  EXPECT_TRUE(std::isnormal(1 / temperature) && temperature > 1e6F) << temperature;
}

TEST(Validate, AHugeTextIsRefusedByItsBeginning) {
  const ServedModel model = ToyModel();
  std::string text;
  while (text.size() < 3'000'000) text += "中";  // so that the cut falls inside a character
  const SharedJson messages = Json((R"([{"role": "user", "content": ")" + text + R"("}])").c_str());
  // Tokenizing all of the first would find its bad byte.
  for (const Prompt& prompt : {Prompt{.content = text + "\xff"}, Prompt{.content = ChatPrompt{.messages = messages}}}) {
    ExpectError(Validate({.prompt = prompt}, model).status(), absl::StatusCode::kInvalidArgument,
                "This model's maximum context length is 100 tokens. However, the prompt has 2621");
  }
}

TEST(Validate, AHugeTextOfFewTokensIsServed) {
  ServedModel model = ToyModel();
  model.tokenizer = Tokenizer::FromJson(R"({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
      "decoder": {"type": "ByteLevel"}, "model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}})")
                        .value();
  const Request request{.prompt = {.content = "a" + std::string(600'000, 'b') + "a"}};  // it drops each b
  EXPECT_EQ(Validate(request, model).value().work.prompt, (Ids{0, 0}));
}

TEST(Validate, TextAndChatBothGetOneBos) {
  const ServedModel model = ToyModel();
  const Request own_bos{.prompt = {.content = "<s>hi", .add_special_tokens = false}};
  for (const Request& request : {TextRequest(), ChatRequest(), own_bos}) {
    EXPECT_EQ(Validate(request, model).value().work.prompt, (Ids{kToyBos, 'h', 'i'}));
  }
}

TEST(Validate, TemplateKwargsOverrideTheServers) {
  ServedModel model = ToyModel();
  model.default_template_kwargs = Json(R"({"tag": "S"})");
  EXPECT_EQ(Validate(ChatRequest(Json(R"({"other": 1})")), model).value().work.prompt[1], 'S');
  EXPECT_EQ(Validate(ChatRequest(Json(R"({"tag": "R"})")), model).value().work.prompt[1], 'R');
}

TEST(Validate, SaysWhatTheModelLacks) {
  ServedModel model = ToyModel();
  ExpectError(Validate({.model = "other"}, model).status(), absl::StatusCode::kNotFound, "toy, alias");
  model.chat_template.reset();
  ExpectError(Validate(ChatRequest(), model).status(), absl::StatusCode::kFailedPrecondition, "--chat-template");
  EXPECT_TRUE(Validate(TextRequest(), model).ok());
  model.tokenizer.reset();
  ExpectError(Validate(TextRequest(), model).status(), absl::StatusCode::kFailedPrecondition, "tokenizer.json");
  EXPECT_TRUE(Validate({.prompt = {.content = Ids{1}}}, model).ok());
}

TEST(ApiKeys, OnlyAWholeKeyIsAuthorized) {
  const std::vector<std::string> keys = {"abc", "second", ""};
  EXPECT_EQ(FindApiKey(keys, "Bearer abc"), 1);
  EXPECT_EQ(FindApiKey(keys, "bearer second"), 2);
  for (const char* bad : {"", "abc", "Bearer ", "Bearer ab", "Bearer abcabc", "Bearer ABC", "Digest abc"}) {
    EXPECT_FALSE(FindApiKey(keys, bad)) << bad;
  }
  EXPECT_EQ(FindApiKey({}, ""), 0);
}

TEST(GenerationDefaults, JoinsTheFiles) {
  const GenerationDefaults defaults =
      ParseGenerationDefaults(R"({"eos_token_id": 1})",
                              R"({"eos_token_id": [2, 3], "temperature": 1, "top_p": 0.5, "top_k": null})",
                              R"({"eos_token": {"content": "</s>"}})")
          .value();
  EXPECT_EQ(defaults.end_tokens, (Ids{1, 2, 3}));
  EXPECT_EQ(defaults.end_token_text, "</s>");
  EXPECT_EQ(defaults.sampling, SamplingParams{.top_p = 0.5F});
}

TEST(GenerationDefaults, TakesTheEndTokensOfAMultimodalCheckpointsTextModel) {
  EXPECT_EQ(ParseGenerationDefaults(R"({"text_config": {"eos_token_id": 4}})", "{}", "{}").value().end_tokens, Ids{4});
}

TEST(GenerationDefaults, NamesABadFile) {
  for (const char* text : {"", "[]", R"({"top_p": 7})", R"({"top_k": "1"})", R"({"eos_token_id": [1e99]})",
                           R"({"max_new_tokens": 4294967297})", R"({"suppress_tokens": ["7"]})"}) {
    ExpectError(ParseGenerationDefaults("{}", text, "{}").status(), absl::StatusCode::kInvalidArgument,
                "generation_config.json");
  }
}

TEST(ParseJsonObject, KeepsKeyOrderAndNamesItsLimits) {
  EXPECT_EQ(ParseJsonObject(R"({"b":1,"a":[2.5]})", "it").value().dump(), R"({"b":1,"a":[2.5]})");
  std::string wide = "{";
  for (size_t key = 0; key <= kMaxJsonKeys; ++key) wide += '"' + std::to_string(key) + "\":0,";
  const std::vector<std::pair<std::string, const char*>> cases = {{"{]", "it is not valid JSON"},
                                                                  {R"({"a":1e999})", "it is not valid JSON"},
                                                                  {"[]", "it must be a JSON object"},
                                                                  {std::string(100'000, '['), "more than 64 deep"},
                                                                  {wide, "more than 4096 keys"}};
  for (const auto& [text, words] : cases) {
    ExpectError(ParseJsonObject(text, "it").status(), absl::StatusCode::kInvalidArgument, words);
  }
}

}  // namespace
}  // namespace sfi
