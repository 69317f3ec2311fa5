{{- if (.Values.dashboard).enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "paramd.name" . }}-dashboard
  labels:
    {{- include "paramd.labels" . | nindent 4 }}
    {{- .Values.dashboard.labels | default (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  paramd.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
