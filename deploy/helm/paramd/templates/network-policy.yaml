{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "paramd.name" . }}
  labels: {{- include "paramd.shardLabels" . | nindent 4 }}
spec:
  podSelector: {{- include "paramd.servers" . | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7070}, {port: 7071}]
      from:
        - podSelector:
            matchLabels: {{- include "paramd.shardLabels" . | nindent 14 }}
        - podSelector:
            matchLabels:
              {{ include "paramd.name" . }}-client: "true"
        {{- with .Values.networkPolicy.clients }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    {{- with .Values.networkPolicy.monitors }}
    - ports: [{port: 7071}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
{{- if .Values.worker.enabled }}
---
# Nothing may call a worker: torchrun's store has no authentication.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "paramd.name" . }}-worker
  labels: {{- include "paramd.workerLabels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "paramd.workerLabels" . | nindent 6 }}
  policyTypes: [Ingress]
{{- end }}
{{- end }}
