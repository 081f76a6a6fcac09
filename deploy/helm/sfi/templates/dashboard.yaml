{{- with .Values.grafanaDashboard -}}
{{- if .enabled -}}
apiVersion: v1
kind: ConfigMap
{{ include "sfi.metadata" (dict "root" $ "suffix" "-dashboard" "labels" .labels "annotations" .annotations) }}
data:
  sfi.json: |
    {{- $.Files.Get "monitoring/dashboard.json" | nindent 4 }}
{{- end }}
{{- end }}
