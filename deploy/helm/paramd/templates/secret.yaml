{{- if not .Values.auth.existingSecret }}
{{- $old := (lookup "v1" "Secret" .Release.Namespace (include "paramd.name" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "paramd.name" . }}
  labels: {{- include "paramd.labels" . | nindent 4 }}
data:
  {{- range $key := list "token" "read-token" }}
  {{ $key }}: {{ get $old $key | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
