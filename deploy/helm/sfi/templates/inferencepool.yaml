{{- if .Values.inferencePool.enabled -}}
{{- $picker := .Values.inferencePool.endpointPicker -}}
{{- if not $picker.name }}{{ fail "inferencePool.endpointPicker.name: name the endpoint picker's Service" }}{{ end -}}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
{{ include "sfi.metadata" (dict "root" .) }}
spec:
  selector:
    matchLabels: {{- include "sfi.selectorLabels" . | nindent 6 }}
  targetPorts:
    - number: {{ int .Values.ports.http }}
  endpointPickerRef:
    name: {{ quote $picker.name }}
    port:
      number: {{ int $picker.port }}
    failureMode: {{ $picker.failureMode }}
{{- end }}
