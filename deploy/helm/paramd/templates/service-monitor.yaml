{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "paramd.name" . }}
  labels:
    {{- include "paramd.shardLabels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector: {{- include "paramd.servers" . | nindent 4 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      authorization:
        credentials: {name: {{ include "paramd.tokenSecret" . | quote }}, key: read-token}
      {{- with include "paramd.tlsSecret" . }}
      scheme: https
      tlsConfig:
        # Prometheus dials the pods' addresses, which the certificate does not name.
        serverName: {{ include "paramd.host" $ }}
        ca:
          secret: {name: {{ quote . }}, key: ca.crt}
        {{- if $.Values.tls.mutual }}
        cert:
          secret: {name: {{ quote . }}, key: tls.crt}
        keySecret: {name: {{ quote . }}, key: tls.key}
        {{- end }}
      {{- end }}
{{- end }}
