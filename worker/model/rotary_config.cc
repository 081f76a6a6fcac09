#include "worker/model/rotary_config.h"

#include <algorithm>
#include <cmath>

#include "base/status_macros.h"
#include "worker/model/rotary.h"

namespace sfi {
namespace {

absl::StatusOr<Llama3Scaling> ReadLlama3(const ConfigFields& rope, int32_t original_context) {
  Llama3Scaling scaling{.original_context = static_cast<double>(original_context)};
  SFI_ASSIGN_OR_RETURN(scaling.factor, rope.Positive("factor"));
  SFI_ASSIGN_OR_RETURN(scaling.low_frequency_factor, rope.Positive("low_freq_factor"));
  SFI_ASSIGN_OR_RETURN(scaling.high_frequency_factor, rope.Positive("high_freq_factor"));
  if (scaling.high_frequency_factor < scaling.low_frequency_factor) {
    return RefuseConfig("high_freq_factor must not be below low_freq_factor");
  }
  return scaling;
}

absl::StatusOr<YarnScaling> ReadYarn(const ConfigFields& rope, int32_t original_context, int32_t context) {
  YarnScaling scaling{.original_context = static_cast<double>(original_context)};
  SFI_ASSIGN_OR_RETURN(scaling.factor, rope.Positive("factor", context / scaling.original_context));
  // As in transformers, a zero in these four stands for the default.
  const auto unless_zero = [&](const char* key, double fallback) -> absl::StatusOr<double> {
    return rope.Number(key, 0).value_or(1) == 0 ? fallback : rope.Positive(key, fallback);
  };
  SFI_ASSIGN_OR_RETURN(scaling.beta_fast, unless_zero("beta_fast", 32));
  SFI_ASSIGN_OR_RETURN(scaling.beta_slow, unless_zero("beta_slow", 1));
  SFI_ASSIGN_OR_RETURN(const double mscale, unless_zero("mscale", 0));
  SFI_ASSIGN_OR_RETURN(const double mscale_all, unless_zero("mscale_all_dim", 0));
  SFI_ASSIGN_OR_RETURN(scaling.truncate, rope.Flag("truncate", true));
  const auto gain = [&](double weight) { return 1 + 0.1 * weight * std::log(std::max(scaling.factor, 1.0)); };
  const double implied = mscale > 0 && mscale_all > 0 ? gain(mscale) / gain(mscale_all) : gain(1);
  SFI_ASSIGN_OR_RETURN(scaling.amplitude, rope.Positive("attention_factor", implied));

  // The remaining keys are vLLM's, and transformers ignores them.
  SFI_ASSIGN_OR_RETURN(const double extrapolation, rope.Positive("extrapolation_factor", 1));
  if (extrapolation != 1) return RefuseConfig("an extrapolation_factor other than 1 is not supported");
  SFI_ASSIGN_OR_RETURN(const double attn_factor, rope.Positive("attn_factor", 1));
  SFI_ASSIGN_OR_RETURN(const bool applies_gain, rope.Flag("apply_yarn_scaling", true));
  if (attn_factor == 1 && applies_gain) return scaling;
  const double amplitude = attn_factor * (applies_gain ? gain(1) : 1);
  const bool stated_twice = rope.Has("attention_factor") || (mscale > 0 && mscale_all > 0);
  if (stated_twice && std::abs(amplitude / scaling.amplitude - 1) > 1e-3) {
    return RefuseConfig("attn_factor and apply_yarn_scaling scale attention by ", amplitude,
                        ", but attention_factor or mscale by ", scaling.amplitude,
                        "; set one to null with --hf-overrides");
  }
  scaling.amplitude = amplitude;
  return scaling;
}

absl::Status CheckFinite(const RotaryEmbedding& rotary) {
  if (std::ranges::all_of(rotary.inverse_frequencies, [](float value) { return std::isfinite(value); }))
    return absl::OkStatus();
  return RefuseConfig("rope_theta and its scaling give frequencies that are not finite");
}

// Older configs have rope_theta and rope_scaling, newer ones rope_parameters, and overrides can mix the two.
absl::Status ReadMainRotary(const ConfigFields& top, const ConfigFields& newer, std::optional<double> default_theta,
                            bool may_be_partial, ModelConfig& config) {
  SFI_ASSIGN_OR_RETURN(const ConfigFields older, top.Object("rope_scaling"));
  const ConfigFields& rope = older.empty() ? newer : older;
  const auto holder_of = [&](const char* key) -> const ConfigFields& {
    if (rope.Has(key)) return rope;
    return newer.Has(key) && !top.Has(key) ? newer : top;
  };
  SFI_ASSIGN_OR_RETURN(const double theta, holder_of("rope_theta").Positive("rope_theta", default_theta));
  SFI_ASSIGN_OR_RETURN(const double share, holder_of("partial_rotary_factor").Positive("partial_rotary_factor", 1));
  SFI_ASSIGN_OR_RETURN(const std::string type, rope.Text(rope.Has("rope_type") ? "rope_type" : "type", "default"));
  if (type == "proportional") {
    SFI_ASSIGN_OR_RETURN(const double factor, rope.Positive("factor", 1));
    if (share > 1) return RefuseConfig("partial_rotary_factor must not be above 1");
    config.rotary = ProportionalRotary(config.head_dim, theta, share, factor);
    return CheckFinite(config.rotary);
  }
  if (share != 1 && !may_be_partial) {
    return RefuseConfig("a partial_rotary_factor other than 1 is not supported for ", config.architecture);
  }
  if (!IsSupportedRotaryShare(share)) {
    return RefuseConfig("a partial_rotary_factor of ", share, " is not supported; 1, 0.5 and 0.25 are");
  }
  const auto dims = static_cast<int32_t>(config.head_dim * share);

  constexpr char kOriginal[] = "original_max_position_embeddings";
  SFI_ASSIGN_OR_RETURN(const int32_t original,
                       (top.Has(kOriginal) ? top : rope).Size(kOriginal, kMaxContext, config.max_context));
  if (type == "default") {
    config.rotary = PlainRotary(dims, theta);
  } else if (type == "linear") {
    SFI_ASSIGN_OR_RETURN(const double factor, rope.Positive("factor"));
    config.rotary = LinearRotary(dims, theta, factor);
  } else if (type == "llama3") {
    SFI_ASSIGN_OR_RETURN(const Llama3Scaling scaling, ReadLlama3(rope, original));
    config.rotary = Llama3Rotary(dims, theta, scaling);
  } else if (type == "yarn") {
    SFI_ASSIGN_OR_RETURN(const YarnScaling scaling, ReadYarn(rope, original, config.max_context));
    config.rotary = YarnRotary(dims, theta, scaling);
    config.max_context =
        static_cast<int32_t>(std::clamp<double>(original * scaling.factor, config.max_context, kMaxContext));
  } else {
    return RefuseConfig("the rope type ", type,
                        " is not supported; default, linear, llama3, proportional and yarn are");
  }
  return CheckFinite(config.rotary);
}

}  // namespace

absl::Status ReadRotary(const ConfigFields& top, bool may_be_partial, ModelConfig& config) {
  SFI_ASSIGN_OR_RETURN(const ConfigFields newer, top.Object("rope_parameters"));
  return ReadMainRotary(top, newer, std::nullopt, may_be_partial, config);
}

absl::Status ReadRotaryByLayerType(const ConfigFields& top, ModelConfig& config) {
  SFI_ASSIGN_OR_RETURN(const ConfigFields both, top.Object("rope_parameters"));
  SFI_ASSIGN_OR_RETURN(const ConfigFields full, both.Object("full_attention"));
  SFI_ASSIGN_OR_RETURN(const ConfigFields local, both.Object("sliding_attention"));
  if (!both.empty() && full.empty() && local.empty()) {
    return RefuseConfig("rope_parameters must have the members full_attention and sliding_attention");
  }
  SFI_RETURN_IF_ERROR(ReadMainRotary(top, full, 1e6, /*may_be_partial=*/false, config));
  SFI_ASSIGN_OR_RETURN(const std::string type, local.Text("rope_type", "default"));
  if (type != "default") return RefuseConfig("the rope type ", type, " is not supported in sliding_attention layers");
  SFI_ASSIGN_OR_RETURN(const double theta, local.Has("rope_theta") ? local.Positive("rope_theta")
                                                                   : top.Positive("rope_local_base_freq", 1e4));
  config.local_rotary = PlainRotary(config.window_head_dim > 0 ? config.window_head_dim : config.head_dim, theta);
  return CheckFinite(config.local_rotary);
}

}  // namespace sfi
