{{/* What the server's pods and the test's pod have in common. */}}
{{- define "sfi.podBasics" -}}
automountServiceAccountToken: false
enableServiceLinks: false
{{- range $key := list "serviceAccountName" "imagePullSecrets" "nodeSelector" }}
{{- with get $.Values $key }}
{{ toYaml (dict $key .) }}
{{- end }}
{{- end }}
{{- with .Values.podSecurityContext }}
securityContext: {{- toYaml . | nindent 2 }}
{{- end }}
{{- $tolerations := .Values.tolerations | default list }}
{{- if eq .Values.device "cuda" }}
{{- $tolerations = append $tolerations (dict "key" .Values.gpuResourceName "operator" "Exists" "effect" "NoSchedule") }}
{{- end }}
{{- with $tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{- define "sfi.containerBasics" -}}
{{- $tag := .Values.image.tag | default (printf "%s-%s" .Chart.AppVersion .Values.device) -}}
image: {{ printf "%s:%s" .Values.image.repository $tag | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- with .Values.securityContext }}
securityContext: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{/* Takes a list: the root, and the user's containers. The default securityContext keeps the pod at the restricted level. */}}
{{- define "sfi.furtherContainers" -}}
{{- $default := (first .).Values.securityContext -}}
{{- $containers := deepCopy (last .) -}}
{{- range $containers -}}
{{- if eq .name "sfi" }}{{ fail "initContainers and sidecars: the name sfi belongs to the server's container" }}{{ end -}}
{{- if and $default (not (hasKey . "securityContext")) }}{{ $_ := set . "securityContext" $default }}{{ end -}}
{{- end -}}
{{- toYaml $containers -}}
{{- end -}}

{{/* Takes a list: the variable's name, and a value such as `apiKey`. */}}
{{- define "sfi.secretVariable" -}}
{{- $secret := last . -}}
- name: {{ first . }}
  valueFrom:
    secretKeyRef: {name: {{ quote $secret.existingSecret }}, key: {{ quote $secret.key }}}
{{- end -}}

{{- define "sfi.apiKeyVariables" -}}
{{- include "sfi.secretVariable" (list "SFI_API_KEY" .Values.apiKey) }}
{{- range $index, $key := .Values.apiKey.extraKeys }}
{{- $secret := dict "existingSecret" $.Values.apiKey.existingSecret "key" $key }}
{{ include "sfi.secretVariable" (list (printf "SFI_API_KEY_%d" $index) $secret) }}
{{- end }}
{{- end -}}

{{/* A new pod may wait for an old one's GPU, and then for its image and its model. */}}
{{- define "sfi.progressDeadline" -}}
{{- $startup := .Values.startupProbe -}}
{{- add .Values.shutdown.timeoutSeconds 600 (mul $startup.periodSeconds $startup.failureThreshold) -}}
{{- end -}}

{{/* Takes a quantity of memory, and rounds it up to whole MiB. */}}
{{- define "sfi.mebibytes" -}}
{{- $factors := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- $number := regexFind "^[0-9.]+([eE][+]?[0-9]+)?" (toString .) -}}
{{- $factor := get $factors (trimPrefix $number (toString .)) -}}
{{- if not (and $number $factor) }}{{ fail (printf "resources: %v is not an amount of memory, such as 8Gi" .) }}{{ end -}}
{{- divf (mulf $number $factor) 1048576 | ceil | int64 -}}
{{- end -}}

{{- define "sfi.resources" -}}
{{- $resources := deepCopy (.Values.resources | default dict) -}}
{{- $gpu := .Values.gpuResourceName -}}
{{- range $resources -}}
{{- if hasKey . $gpu -}}
{{- fail (printf "resources: leave out %s, which is workers x tensorParallelSize" $gpu) -}}
{{- end -}}
{{- end -}}
{{- if eq .Values.device "cuda" -}}
{{- $count := mul .Values.workers .Values.tensorParallelSize -}}
{{- $_ := set $resources "limits" (set ($resources.limits | default dict) $gpu $count) -}}
{{- with mul .Values.workers .Values.kvOffloadingGiB 1024 -}}
  {{- $tiers := . -}}
  {{- /* Without a request, Kubernetes would take the limit for one. */ -}}
  {{- $requests := merge ($resources.requests | default dict) (dict "memory" ($resources.limits.memory | default "0")) -}}
  {{- $_ = set $resources "requests" $requests -}}
  {{- range $resources -}}
    {{- if hasKey . "memory" }}{{ $_ = set . "memory" (printf "%dMi" (add (include "sfi.mebibytes" .memory) $tiers)) }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- end -}}
{{- toYaml $resources -}}
{{- end -}}
