# Qwen3-4B with a context of 128K tokens, on one 80 GB GPU, for other machines to use.
#
#   SFI_API_KEY=... sfi serve --config config/qwen3-128k.yaml

model: Qwen/Qwen3-4B
served_model_name: qwen3
host: 0.0.0.0
device: cuda

# The checkpoint's own context is 32K. YaRN stretches it four times.
max_model_len: 128K
hf_overrides:
  rope_scaling:
    rope_type: yarn
    factor: 4.0
    original_max_position_embeddings: 32768

default_chat_template_kwargs:
  enable_thinking: false

# Long answers get time to finish during a rolling update.
shutdown_timeout: 300
