{{/* Short enough for the suffixes of pods and of the worker Job. */}}
{{- define "paramd.name" -}}
{{- $name := ternary .Release.Name (printf "%s-paramd" .Release.Name) (contains "paramd" .Release.Name) }}
{{- if gt (len $name) 40 }}
{{- printf "%s-%s" (trunc 33 $name | trimSuffix "-") (sha256sum $name | trunc 6) }}
{{- else }}
{{- $name }}
{{- end }}
{{- end }}

{{- define "paramd.labels" -}}
app.kubernetes.io/name: paramd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "paramd.shardLabels" -}}
{{ include "paramd.labels" . }}
app.kubernetes.io/component: shard
{{- end }}

{{- define "paramd.workerLabels" -}}
{{ include "paramd.labels" . }}
app.kubernetes.io/component: worker
{{- end }}

{{- define "paramd.domain" -}}
{{ include "paramd.name" . }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}

{{- define "paramd.host" -}}
{{ include "paramd.name" . }}-0.{{ include "paramd.domain" . }}
{{- end }}

{{- define "paramd.peers" -}}
{{- range $shard := until (int .Values.shards) }}
{{- if $shard }},{{ end }}
{{- include "paramd.name" $ }}-{{ $shard }}.{{ include "paramd.domain" $ }}:7070
{{- end }}
{{- end }}

{{- define "paramd.tokenSecret" -}}
{{ .Values.auth.existingSecret | default (include "paramd.name" .) }}
{{- end }}

{{/* A StatefulSet's claims cannot be changed. */}}
{{- define "paramd.volumeSize" -}}
{{- $old := lookup "apps/v1" "StatefulSet" .Release.Namespace (include "paramd.name" .) }}
{{- range dig "spec" "volumeClaimTemplates" list $old }}
{{- .spec.resources.requests.storage }}
{{- else -}}
50Gi
{{- end }}
{{- end }}

{{/* Empty without TLS. */}}
{{- define "paramd.tlsSecret" -}}
{{- if not .Values.insecure }}
{{- .Values.tls.existingSecret | default (printf "%s-tls" (include "paramd.name" .)) }}
{{- end }}
{{- end }}

{{/*
Takes the context and a Secret as the cluster has it. `helm template` sees no cluster, where even a
list of Secrets comes back as nothing, and so draws new ones each time. Kubernetes must then refuse
to put them in place of those that workers hold.
*/}}
{{- define "paramd.immutable" -}}
{{- if or (last .).immutable (not (lookup "v1" "Secret" (first .).Release.Namespace "")) }}
immutable: true
{{- end }}
{{- end }}

{{/* The settings that the pods of shards and of workers share. */}}
{{- define "paramd.pod" -}}
automountServiceAccountToken: false
# A Service whose name begins with "paramd" would otherwise set PARAMD_* variables.
enableServiceLinks: false
securityContext: {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "paramd.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
{{- end }}

{{- define "paramd.checkValues" -}}
{{- if and .Values.insecure .Values.tls.existingSecret }}
{{- fail "insecure turns TLS off, so it cannot go with tls.existingSecret" }}
{{- end }}
{{- if and .Values.tls.mutual (not .Values.tls.existingSecret) }}
{{- fail "tls.mutual needs tls.existingSecret, the shards' certificate" }}
{{- end }}
{{- if and .Values.tls.mutual .Values.worker.enabled (not .Values.worker.tlsSecret) }}
{{- fail "with tls.mutual, the workers need a certificate in worker.tlsSecret" }}
{{- end }}
{{- with lookup "apps/v1" "StatefulSet" .Release.Namespace (include "paramd.name" .) }}
{{- $serving := get (.metadata.annotations | default dict) "paramd/serving-shards" }}
{{- if and $serving (not $.Values.maintenance) (ne (int $serving) (int $.Values.shards)) }}
{{- fail (printf "the cluster has %s shards, not %d; to change that use deploy/reshard.py, which moves the checkpoints" $serving (int $.Values.shards)) }}
{{- end }}
{{- end }}
{{- end }}
