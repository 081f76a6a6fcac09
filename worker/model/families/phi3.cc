#include "worker/model/families/family.h"

namespace sfi {
namespace {

absl::Status DescribeFusedTensors(const ConfigFields& /*top*/, ModelConfig& config) {
  config.fused_tensors = {
      {"self_attn.qkv_proj.weight", {"self_attn.q_proj.weight", "self_attn.k_proj.weight", "self_attn.v_proj.weight"}},
      {"mlp.gate_up_proj.weight", {"mlp.gate_proj.weight", "mlp.up_proj.weight"}}};
  return absl::OkStatus();
}

}  // namespace

// Phi-3 and Phi-4: Llama's layers, with fused tensors.
const Family kPhi3 = {.architecture = "Phi3ForCausalLM",
                      .model_type = "phi3",
                      .defaults = R"({"rms_norm_eps": 1e-5})",
                      .partial_rotary = true,
                      .describe = DescribeFusedTensors};

}  // namespace sfi
