{{- if .Values.replicas }}
{{- $name := include "paramd.name" . }}
# The shards keep the map in binaryData, which the chart never states, so upgrades leave it alone.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "paramd.mapName" . }}
  labels: {{- include "paramd.shardLabels" . | nindent 4 }}
  annotations:
    # It belongs with the volumes, which outlast the release too.
    helm.sh/resource-policy: keep
data:
  # Here and not in the pods' template, so that scaling restarts no pod.
  shards: {{ .Values.shards | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  labels: {{- include "paramd.shardLabels" . | nindent 4 }}
rules:
  # Not `create`, which cannot be limited to one name.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ include "paramd.mapName" . }}]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "paramd.shardLabels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "paramd.serviceAccount" . | quote }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
