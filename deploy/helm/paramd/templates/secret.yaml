{{- if not .Values.auth.existingSecret }}
{{- $old := lookup "v1" "Secret" .Release.Namespace (include "paramd.name" .) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "paramd.name" . }}
  labels: {{- include "paramd.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
{{- include "paramd.immutable" (list . $old) }}
data:
  {{- range $key := list "token" "read-token" }}
  {{ $key }}: {{ get ($old.data | default dict) $key | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
