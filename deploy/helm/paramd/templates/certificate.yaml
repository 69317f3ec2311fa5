{{- if (.Values.tls.certManager).enabled }}
{{- $name := include "paramd.name" . }}
{{- $issuer := .Values.tls.certManager.issuerRef }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ $name }}
  labels: {{- include "paramd.labels" . | nindent 4 }}
spec:
  secretName: {{ include "paramd.tlsSecret" . }}
  issuerRef: {{ $issuer | default (dict "kind" "Issuer" "name" (printf "%s-ca" $name)) | toJson }}
  # Shards call each other.
  usages: [digital signature, key encipherment, server auth, client auth]
  {{- if $issuer }}
  dnsNames: {{ include "paramd.hosts" . | splitList "," | toJson }}
  {{- else }}
  # With loopback, for forwarded ports. Another's issuer may refuse those names.
  dnsNames: {{ append (include "paramd.hosts" . | splitList ",") "localhost" | toJson }}
  ipAddresses: [127.0.0.1, "::1"]
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ $name }}-self-signed
  labels: {{- include "paramd.labels" . | nindent 4 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ $name }}-ca
  labels: {{- include "paramd.labels" . | nindent 4 }}
spec:
  isCA: true
  commonName: {{ $name }} CA
  secretName: {{ $name }}-ca
  issuerRef: {kind: Issuer, name: {{ $name }}-self-signed}
  # Workers outside the cluster hold a copy, so it lasts long and keeps its key.
  duration: 262800h
  privateKey: {rotationPolicy: Never}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ $name }}-ca
  labels: {{- include "paramd.labels" . | nindent 4 }}
spec:
  ca: {secretName: {{ $name }}-ca}
  {{- end }}
{{- end }}
