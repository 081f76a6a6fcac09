# Every key of `sfi serve` that sets something, at its default. Those with none are commented out, with an example.
#
#   sfi serve MODEL --config config/default.yaml
#
# Each key is also a flag, with hyphens for underscores, and flags win. docs/configuration.md describes them all.

# The model
# model: Qwen/Qwen3-4B            # a folder or a Hugging Face id
revision: main
load_format: auto                 # dummy: random weights, for measuring speed
# hf_overrides: {max_position_embeddings: 8192}
# download_dir: /models           # unset: the Hugging Face cache
# hf_token: hf_example            # HF_TOKEN keeps it out of the file

# The tokenizer, and the defaults of requests
# tokenizer: Qwen/Qwen3-8B
# tokenizer_revision: main
generation_config: auto           # or vllm, or a folder
# override_generation_config: {temperature: 0.6}
# seed: 1

# The API
host: 127.0.0.1                   # 0.0.0.0 lets other machines in: set a key first
port: 8000                        # /health, /ready and /metrics
# grpc_port: 50051                # unset: 50051, or a free one if that is in use
enable_grpc: true
# root_path: /llm
# api_key: [current, previous]    # SFI_API_KEY keeps it out of the file
enable_force_include_usage: false
# allowed_origins: ["http://localhost:3000"]
# ssl_certfile: certificate.pem   # with ssl_keyfile: TLS on both ports
# ssl_keyfile: key.pem
# served_model_name: [qwen3, default]
# chat_template: templates/mine.jinja
# default_chat_template_kwargs: {enable_thinking: false}
tool_call_parser: auto
reasoning_parser: auto

# Attention
policy: exact                     # for requests that name none: exact, dense, fast, paper, or one of `policies`
# policies: {small: {base: exact, selected: 256}}

# Workers and memory
workers: 1
device: auto
# max_model_len: 32K              # unset: the model's context; auto: the longest that fits
max_num_seqs: auto
max_num_batched_tokens: auto
gpu_memory_utilization: 0.9
num_gpu_blocks_override: auto     # pages of 16 tokens
kv_offloading_size: auto          # GiB of host memory for each worker
kv_cache_dtype: auto              # or fp8
tensor_parallel_size: 1
enable_prefix_caching: true
enforce_eager: false
overlap_selection: true
cpu_threads: auto

# Operation
max_queued_requests: 1024
max_connections: 8192             # on each port
idle_timeout: 120                 # seconds
worker_stall_timeout: 120         # seconds
shutdown_timeout: 30              # seconds
log_level: info
log_format: text                  # or json
sse_keep_alive_interval: 10       # seconds
disable_uvicorn_access_log: false
# disable_access_log_for_endpoints: [/v1/models]
