{{- if not (or .Values.tls.existingSecret .Values.insecure (.Values.tls.certManager).enabled) }}
{{- $name := include "paramd.tlsSecret" . }}
{{- $old := lookup "v1" "Secret" .Release.Namespace $name }}
{{- $data := $old.data | default dict }}
{{- $hosts := include "paramd.hosts" . }}
{{- if ne (dig "metadata" "annotations" "paramd/hosts" "" $old) $hosts }}
{{- $ca := "" }}
{{- if $data }}
{{- if not (hasKey $data "ca.key") }}
{{- fail (printf "the Secret %s is not this chart's; name it in tls.existingSecret, or delete it" $name) }}
{{- end }}
{{- $ca = buildCustomCert (get $data "ca.crt") (get $data "ca.key") }}
{{- else }}
{{- $ca = genCA (printf "paramd CA %s" (randNumeric 8)) 10950 }}
{{- end }}
{{- $own := genSignedCert "paramd shard" (list "127.0.0.1" "::1") (append (splitList "," $hosts) "localhost") 3650 $ca }}
{{- $data = dict "ca.crt" (b64enc $ca.Cert) "ca.key" (b64enc $ca.Key) "tls.crt" (b64enc $own.Cert) "tls.key" (b64enc $own.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "paramd.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
    paramd/hosts: {{ quote $hosts }}
{{- include "paramd.immutable" (list . $old) }}
data: {{- toYaml $data | nindent 2 }}
{{- end }}
