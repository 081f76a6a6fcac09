{{/* The pod's spec depends on these settings, so each must come from its own value. */}}
{{- define "sfi.refuseChartsOwnSettings" -}}
{{- $owners := dict
  "model" "model.id" "revision" "model.revision" "device" "device" "workers" "workers"
  "data_parallel_size" "workers" "dp" "workers"
  "tensor_parallel_size" "tensorParallelSize" "tp" "tensorParallelSize" "host" "host" "port" "ports.http"
  "enable_grpc" "grpc.enabled" "no_enable_grpc" "grpc.enabled" "kv_offloading_size" "kvOffloadingGiB"
  "grpc_port" "ports.grpc" "shutdown_timeout" "shutdown.timeoutSeconds" "api_key" "apiKey.existingSecret"
  "ssl_certfile" "tls.existingSecret" "ssl_keyfile" "tls.existingSecret" "config" "config" -}}
{{- range $key, $_ := .Values.config -}}
{{- with get $owners (replace "-" "_" $key) -}}
{{- fail (printf "config.%s: set the value %s instead" $key .) -}}
{{- end -}}
{{- end -}}
{{- range $argument := .Values.extraArgs -}}
{{- $flag := regexFind "^--?[a-z_-]+" (toString $argument) -}}
{{- $name := trimAll "-" $flag | replace "-" "_" -}}
{{- range $key, $owner := $owners -}}
{{- /* A long flag may be cut short. */ -}}
{{- if or (eq $name $key) (and $name (hasPrefix "--" $flag) (hasPrefix $name $key)) -}}
{{- fail (printf "extraArgs: in place of %s, set the value %s" $flag $owner) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{/* The server's YAML file. */}}
{{- define "sfi.config" -}}
{{- include "sfi.refuseChartsOwnSettings" . -}}
{{- if eq (int .Values.ports.http) (int .Values.ports.grpc) -}}
{{- fail "ports.http and ports.grpc must differ" -}}
{{- end -}}
{{- $model := .Values.model -}}
{{- $config := dict
  "device" .Values.device "workers" .Values.workers "tensor_parallel_size" .Values.tensorParallelSize
  "host" .Values.host "port" .Values.ports.http "grpc_port" .Values.ports.grpc
  "shutdown_timeout" .Values.shutdown.timeoutSeconds -}}
{{- if eq .Values.device "cuda" }}{{ $_ := set $config "kv_offloading_size" .Values.kvOffloadingGiB }}{{ end -}}
{{- if not .Values.grpc.enabled }}{{ $_ := set $config "enable_grpc" false }}{{ end -}}
{{- if $model.volume -}}
  {{- if $model.revision }}{{ fail "model.revision is for a download, and model.volume is set" }}{{ end -}}
  {{- $_ := set $config "model" (printf "/models/%s" ($model.path | default "") | clean) -}}
  {{- with $model.id }}{{ $_ = set $config "served_model_name" . }}{{ end -}}
{{- else -}}
  {{- if $model.path }}{{ fail "model.path is a folder in model.volume, which is not set" }}{{ end -}}
  {{- $_ := set $config "model" ($model.id | default "HuggingFaceTB/SmolLM2-360M-Instruct") -}}
  {{- with $model.revision }}{{ $_ = set $config "revision" . }}{{ end -}}
{{- end -}}
{{- if .Values.tls.existingSecret -}}
  {{- $_ := set $config "ssl_certfile" "/etc/sfi-tls/tls.crt" -}}
  {{- $_ = set $config "ssl_keyfile" "/etc/sfi-tls/tls.key" -}}
{{- end -}}
{{- range $key, $value := .Values.config -}}
  {{- if not (kindIs "invalid" $value) }}{{ $_ := set $config (replace "-" "_" $key) $value }}{{ end -}}
{{- end -}}
{{- toYaml $config -}}
{{- end -}}

{{- define "sfi.rootPath" -}}
{{- (include "sfi.config" . | fromYaml).root_path | default "" | trimSuffix "/" -}}
{{- end -}}
