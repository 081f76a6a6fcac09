#pragma once

#include <array>

// The flags of `vllm serve`, up to release 0.36, that set nothing here. They are grouped by the reason.
//
//   name       a switch
//   name=      takes a value
//   name=a|b   takes a value; these ask for what this server does anyway, and pass in silence
//   name*      takes a list
//   name{}     takes JSON
//
// A short form may follow the name after a comma.
namespace sfi {

struct VllmFlagGroup {
  const char* reason;
  const char* flags;
};

// Leaving these out changes no reply and weakens no protection. They are accepted, and one log line names them.
inline constexpr std::array kIgnoredVllmFlags = std::to_array<VllmFlagGroup>({
    {"tuning of vLLM's own engine",
     // Kernels and compilation.
     "additional-config{} attention-backend= attention-config,-ac{} compilation-config,-cc{} cuda-graph-sizes* "
     "cudagraph-capture-sizes* disable-cascade-attn enable-flashinfer-autotune engram-config{} gdn-prefill-backend= "
     "ir-op-priority{} jit-monitor-mode= jit-monitor-verbose kda-decode-backend= kda-prefill-backend= kernel-config{} "
     "linear-backend= max-context-len-to-capture= max-cudagraph-capture-size= max-seq-len-to-capture= model-impl= "
     "moe-backend= monokernel optimization-level,-O{} performance-mode= sparse-indexer-topk-backend= use-fp64-gumbel "
     // Scheduling.
     "async-scheduling async-scheduling-depth= cache-aware-admission-threshold= cache-aware-admission-window= "
     "disable-async-output-proc enable-prefill-hold long-prefill-token-threshold= "
     "long-prefill-token-threshold-adaptive max-long-partial-prefills= max-num-active-seqs= max-num-partial-prefills= "
     "max-num-scheduled-tokens= multi-step-stream-outputs num-lookahead-slots= num-scheduler-steps= "
     "pp-microbatch-min-tokens= preemption-mode= prefill-hold-max-wait= prefill-hold-ttft-weight= "
     "prefill-schedule-interval= scheduler-delay-factor= scheduler-reserve-full-isl stream-interval= watermark= "
     // Caches.
     "disable-hybrid-kv-cache-manager enable-cumem-allocator enable-extensible-kv-cache "
     "enable-mamba-cache-stochastic-rounding enable-mamba-shared-prefix-checkpoint kv-offloading-backend= "
     "kv-sharing-fast-prefill mamba-backend= mamba-block-size= mamba-cache-dtype= mamba-cache-mode= "
     "mamba-cache-philox-rounds= mamba-prefill-backend= mamba-ssm-cache-dtype= mamba-ssu-algorithm= "
     "max-async-kv-loads-per-step= max-num-inflight-kv-loads= prefix-cache-retention-interval= "
     "prefix-caching-hash-algo= prefix-match-unit= replayssm-buffer-len= swa-bounded-replay swap-space= use-replayssm "
     "use-v2-block-manager "
     // Processes and their communication.
     "all2all-backend= all2all-timeout-seconds= api-server-count,-asc= cp-kv-cache-interleave-size= "
     "cpu-distributed-timeout-seconds= data-parallel-address,-dpa= data-parallel-backend,-dpb= "
     "data-parallel-coordinator-startup-timeout-seconds= data-parallel-rpc-port,-dpp= data-parallel-supervisor-port= "
     "dbo-decode-token-threshold= dbo-prefill-token-threshold= dbo-schedule= dcp-comm-backend= "
     "dcp-kv-cache-interleave-size= dcp-q-replicate decode-context-parallel-size,-dcp=1 disable-custom-all-reduce "
     "disable-frontend-multiprocessing disable-nccl-for-dp-synchronization distributed-executor-backend= "
     "distributed-timeout-seconds= dp-supervisor-probe-failure-threshold= dp-supervisor-probe-interval-s= "
     "dp-supervisor-probe-timeout-s= dp-sync-interval= enable-batch-sharded-sampling enable-dbo enable-fault-tolerance "
     "enable-hc-sp enable-shm-tensor-arena endpoint-plugin-stop-timeout= engine-use-ray fail-on-environ-validation "
     "fault-tolerance-config{} master-addr= master-port= numa-bind numa-bind-cpus* numa-bind-nodes* "
     "ray-workers-use-nsight renderer-num-workers= tokenizer-pool-extra-config{} tokenizer-pool-size= "
     "tokenizer-pool-type= ubatch-size= watchdog-config{} worker-use-ray "
     // Loading.
     "allow-deprecated-quantization ignore-patterns* max-parallel-loading-workers= model-loader-extra-config{} "
     "pt-load-map-location{} release-weight-page-cache safetensors-load-strategy= safetensors-prefetch-block-size= "
     "safetensors-prefetch-num-threads= shuffle-safetensors-files use-tqdm-on-load "
     // Settings of features that are refused.
     "cohere-format= cohere-is-reasoning-model enable-flash-late-interaction enable-lora-embedding-modules "
     "enable-lora-bias enable-mixed-moe-lora-format enable-moe-shared-loras enable-tower-connector-lora "
     "fully-sharded-loras lora-dtype= lora-extra-vocab-size= lora-split-k-reduction= lora-target-modules* "
     "max-cpu-loras= max-expert-lora-rank= max-lora-cls-labels= max-lora-rank= max-loras= specialize-active-lora"},
    {"a KV page holds 16 tokens", "block-size=16"},
    {"prefill is always chunked", "enable-chunked-prefill"},
    {"a request's priority always counts", "scheduling-policy="},
    {"--max-queued-requests bounds the queue", "max-num-queued-reqs= max-num-queued-tokens="},
    {"an FP8 cache always scales each key and value", "calculate-kv-scales"},
    {"no model with a sliding window is served", "disable-sliding-window"},
    {"the exact policy drafts by itself",
     "ngram-prompt-lookup-max= ngram-prompt-lookup-min= num-speculative-tokens= spec-method= spec-model= spec-tokens= "
     "speculative-config,-sc{} speculative-disable-by-batch-size= speculative-draft-tensor-parallel-size= "
     "speculative-max-model-len= speculative-model="},
    {"each worker holds every expert",
     "enable-ep-weight-filter enable-eplb enable-expert-parallel,-ep eplb-config{} expert-placement-strategy= "
     "num-redundant-experts="},
    {"weights stay on the device",
     "cpu-offload-gb=0 cpu-offload-params* offload-backend= offload-group-size=0 offload-num-in-group= offload-params* "
     "offload-prefetch-step="},
    {"only text is served",
     "allowed-local-media-path= allowed-media-domains* disable-chunked-mm-input disable-mm-preprocessor-cache "
     "ec-events-config{} ec-manager-config{} enable-mm-embeds encoder-cache-size= interleave-mm-strings "
     "language-model-only limit-mm-per-prompt{} media-io-kwargs{} mm-device-do-normalize mm-encoder-attn-backend= "
     "mm-encoder-attn-dtype= mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-every-wrap "
     "mm-encoder-fp8-scale-save-margin= mm-encoder-fp8-scale-save-path= mm-encoder-tp-mode= mm-hasher-algorithm= "
     "mm-ipc-gpu-memory-gb= mm-processor-cache-gb= mm-processor-cache-type= mm-processor-device= mm-processor-kwargs{} "
     "mm-shm-cache-buffer-name= mm-shm-cache-max-object-size-mb= mm-tensor-ipc= mm-tensor-refs-config{} "
     "skip-mm-profiling trust-request-mm-kwargs video-pruning-method= video-pruning-rate="},
    {"a checkpoint's code is never run", "code-revision= trust-remote-code"},
    {"a request with tools may always call them", "enable-auto-tool-choice"},
    {"--reasoning-parser decides", "enable-reasoning"},
    {"there is one engine for structured output", "guided-decoding-backend= guided-decoding-disable-fallback"},
    {"a request may ask for 20 logprobs", "max-logprobs=20"},
    {"always on", "enable-prompt-tokens-details enable-request-id-headers"},
    {"prompts and outputs are never logged",
     "disable-log-requests enable-log-deltas enable-log-outputs enable-log-requests log-error-stack max-log-len="},
    {"statistics go to /metrics alone",
     "aggregate-engine-logging disable-log-stats enable-logging-iteration-details enable-per-request-metrics "
     "enable-server-load-tracking"},
    {"the metrics are a fixed set",
     "cudagraph-metrics custom-histogram-buckets{} enable-mfu-metrics kv-cache-metrics kv-cache-metrics-sample= "
     "per-request-spec-decode-metrics=none show-hidden-metrics-for-version="},
    {"no traces, profiles or KV events are sent",
     "collect-detailed-traces* enable-layerwise-nvtx-tracing kv-events-config{} otlp-traces-endpoint= "
     "profiler-config{}"},
    {"the routes that this is for do not exist",
     "disable-fastapi-docs enable-nccl-comm-suspend enable-offline-docs enable-sleep-mode "
     "enable-tokenizer-info-endpoint sleep-mode-backend= sleep-mode-offload-cudagraph sleep-preserve-parameter-names*"},
    {"replies have no system_fingerprint", "fingerprint-mode=none fingerprint-value="},
    {"a request's header may have 16 KiB", "h11-max-header-count= h11-max-incomplete-event-size="},
    {"web pages send keys, not cookies", "allow-credentials"},
    {"the certificate is read once, so a new one needs a restart", "enable-ssl-refresh"},
    {"clients are not asked for certificates", "ssl-ca-certs="},
});

// Without these a server would give other replies, protect less, or take what it was told to leave. A switch that is
// turned off passes.
inline constexpr std::array kRefusedVllmFlags = std::to_array<VllmFlagGroup>({
    {"the model is computed in bfloat16, which may give other tokens; leave the flag out to accept that",
     "dtype=auto|bfloat16"},
    {"a worker holds all the layers and the whole context; use --tensor-parallel-size",
     "pipeline-parallel-size,-pp=1 prefill-context-parallel-size,-pcp=1"},
    {"a server runs on one machine and starts all its workers; put several servers behind a router",
     "data-parallel-external-lb,-dpe data-parallel-hybrid-lb,-dph data-parallel-multi-port-external-lb,-dpm "
     "data-parallel-rank,-dpn= data-parallel-start-rank,-dpr=0 elastic-ep-max-dp-size= enable-elastic-ep headless "
     "headless-client-handshake-address= nnodes,-n=1 node-rank,-r=0"},
    {"choose GPUs with CUDA_VISIBLE_DEVICES", "device-ids="},
    {"size the KV pool with --gpu-memory-utilization or --num-gpu-blocks-override", "kv-cache-memory-bytes="},
    {"--kv-cache-dtype applies to every layer, with scales of its own",
     "kv-cache-dtype-skip-layers* quantization-param-path="},
    {"weights are not quantised as they load; serve a quantised checkpoint", "quantization-config{}"},
    {"adapters are not loaded, so merge yours into the checkpoint",
     "default-mm-loras{} enable-lora enable-prompt-adapter lora-modules* prompt-adapters* qlora-adapter-name-or-path="},
    {"only the generation of text is served",
     "convert=auto|none diffusion-config,-dc{} ec-transfer-config{} enable-prompt-embeds mm-encoder-only "
     "override-pooler-config{} pooler-config{} runner=auto|generate task=auto|generate"},
    {"only tokenizer.json is read", "skip-tokenizer-init tokenizer-mode=auto|hf|slow"},
    {"only the model's own config.json is read; change it with --hf-overrides",
     "config-format=auto|hf hf-config-path="},
    {"Python plug-ins are not run",
     "io-processor-plugin= logits-processor-pattern= logits-processors* middleware= model-class-overrides{} "
     "reasoning-parser-plugin= scheduler-cls= tool-parser-plugin= worker-cls=auto worker-extension-cls="},
    {"weights are loaded once, from files",
     "checkpoint-prepare-on-startup model-share-config{} weight-transfer-config{}"},
    {"clients' certificates are not checked; use --api-key, or a proxy that checks them", "ssl-cert-reqs=0"},
    {"the ciphers cannot be chosen; end TLS in a proxy", "ssl-ciphers="},
    {"only TCP ports are opened", "uds="},
    {"--allowed-origins is the only limit on web pages", R"(allowed-headers=*|["*"] allowed-methods=*|["*"])"},
    {"only the size of a request bounds tokenizing", "max-tokenize-tokens="},
    {"vLLM's engine service is always on --grpc-port, and --port is HTTP's", "grpc"},
    {"logs go to stderr, as --log-level and --log-format say", "log-config-file= logging-config{}"},
    {"logprobs are those of the model's own logits", "logprobs-mode=raw_logprobs"},
    {"ban tokens with a request's logit_bias", "masked-token-ids*"},
    {"a request cannot bring a template; use --chat-template", "trust-request-chat-template"},
    {"replies would not be what it asks for",
     "anthropic-disabled-thinking-effort=auto aux-output-config{} chat-template-content-format=auto|string "
     "enable-prompt-token-ids enable-return-routed-experts enable-scale-out enable-trace-replay "
     "exclude-tools-when-tool-choice-none guided-decoding-disable-additional-properties "
     "guided-decoding-disable-any-whitespace reasoning-config{} reasoning-effort-map{} response-role=assistant "
     "return-sampling-mask return-tokens-as-token-ids tokens-only tool-server= tool-strict-level=auto "
     "watermark-config{}"},
});

}  // namespace sfi
