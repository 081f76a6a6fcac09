{{- define "sfi.name" -}}
{{- .Values.nameOverride | default .Chart.Name | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{/* Leaves room for the longest suffix, "-dashboard", within a name's 63 characters. */}}
{{- define "sfi.fullname" -}}
{{- $name := include "sfi.name" . -}}
{{- $joined := ternary .Release.Name (printf "%s-%s" .Release.Name $name) (contains $name .Release.Name) -}}
{{- .Values.fullnameOverride | default $joined | trunc 53 | trimSuffix "-" -}}
{{- end -}}

{{- define "sfi.releaseLabels" -}}
app.kubernetes.io/name: {{ include "sfi.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* The component keeps the test's pod out of the Services, and the headless Service out of the ServiceMonitor. */}}
{{- define "sfi.selectorLabels" -}}
{{ include "sfi.releaseLabels" . }}
app.kubernetes.io/component: server
{{- end -}}

{{/* Takes `root`, and if wanted a `suffix` for the name, a `component`, `labels` and `annotations`. */}}
{{- define "sfi.metadata" -}}
{{- $root := .root -}}
{{- $own := include "sfi.releaseLabels" $root | fromYaml -}}
{{- $_ := set $own "app.kubernetes.io/component" (.component | default "server") -}}
{{- $_ = set $own "app.kubernetes.io/version" $root.Chart.AppVersion -}}
{{- $_ = set $own "app.kubernetes.io/managed-by" $root.Release.Service -}}
{{- $_ = set $own "helm.sh/chart" (printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_") -}}
metadata:
  name: {{ include "sfi.fullname" $root }}{{ .suffix }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels: {{- merge $own (.labels | default dict) | toYaml | nindent 4 }}
  {{- with .annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end -}}

{{- define "sfi.scheme" -}}
{{- if .Values.tls.existingSecret }}https{{ else }}http{{ end -}}
{{- end -}}

{{/* The Prometheus Operator names a job after its Service. */}}
{{- define "sfi.metricsSelector" -}}
{{- .Values.metricsSelector | default (printf "namespace=%q, job=%q" .Release.Namespace (include "sfi.fullname" .)) -}}
{{- end -}}
