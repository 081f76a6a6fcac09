apiVersion: v1
kind: ConfigMap
{{ include "sfi.metadata" (dict "root" .) }}
data:
  config.yaml: |
    {{- include "sfi.config" . | nindent 4 }}
