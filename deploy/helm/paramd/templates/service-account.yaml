{{- $account := .Values.serviceAccount | default dict }}
{{- if and (not $account.name) (or .Values.replicas $account.annotations) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "paramd.name" . }}
  labels: {{- include "paramd.shardLabels" . | nindent 4 }}
  {{- with $account.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
automountServiceAccountToken: false
{{- end }}
