{{- if .Values.prometheusRule.enabled -}}
{{- $settings := .Values.prometheusRule -}}
{{- $disabled := $settings.disabled | default list -}}
{{- $thresholds := deepCopy ($settings.thresholds | default dict) -}}
{{- $file := .Files.Get "monitoring/alerts.yaml" | fromYaml -}}
{{- $rules := list -}}
{{- range (first $file.groups).rules -}}
  {{- $expr := replace `job="sfi"` (include "sfi.metricsSelector" $) .expr -}}
  {{- if and (hasKey $thresholds .alert) (regexMatch "> [0-9.]+$" $expr) -}}
    {{- $expr = regexReplaceAll "[0-9.]+$" $expr (get $thresholds .alert | toString) -}}
    {{- $_ := unset $thresholds .alert -}}
  {{- end -}}
  {{- if not (has .alert $disabled) }}{{ $rules = append $rules (set . "expr" $expr) }}{{ end -}}
  {{- $disabled = without $disabled .alert -}}
{{- end -}}
{{- range $disabled }}{{ fail (printf "prometheusRule.disabled: there is no alert %s" .) }}{{ end -}}
{{- range keys $thresholds }}{{ fail (printf "prometheusRule.thresholds: there is no alert %s with a threshold" .) }}{{ end -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "sfi.metadata" (dict "root" . "labels" $settings.labels) }}
spec:
  groups:
    - name: sfi
      rules: {{- toYaml $rules | nindent 8 }}
{{- end }}
