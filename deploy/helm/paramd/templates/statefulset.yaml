{{- include "paramd.checkValues" . }}
{{- $tls := include "paramd.tlsSecret" . }}
{{- $resources := deepCopy .Values.resources }}
{{- if .Values.gpu.enabled }}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpu.resource 1)) }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "paramd.name" . }}
  labels: {{- include "paramd.shardLabels" . | nindent 4 }}
  {{- if not .Values.maintenance }}
  annotations:
    paramd/serving-shards: {{ .Values.shards | quote }}
  {{- end }}
spec:
  replicas: {{ .Values.shards }}
  serviceName: {{ include "paramd.name" . }}
  # No job runs until all shards do, so none should wait for another.
  podManagementPolicy: Parallel
  # A rolling update would wait for ever: shard 0 refuses a shard of another version.
  updateStrategy:
    type: OnDelete
  selector:
    matchLabels: {{- include "paramd.shardLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "paramd.shardLabels" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "paramd.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.stopTimeout 30 }}
      {{- range $key := list "priorityClassName" "runtimeClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: shard
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          {{- if .Values.maintenance }}
          command: [sh, -c, "trap 'exit 0' TERM; sleep infinity & wait"]
          {{- else }}
          command: [paramd, serve]
          {{- with .Values.extraArgs }}
          args: {{ toJson . }}
          {{- end }}
          {{- range $probe, $path := dict "livenessProbe" "/healthz" "readinessProbe" "/readyz" }}
          {{ $probe }}:
            httpGet:
              path: {{ $path }}
              port: http
              scheme: {{ if $tls }}HTTPS{{ else }}HTTP{{ end }}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ if eq $path "/healthz" }}24{{ else }}2{{ end }}
          {{- end }}
          {{- end }}
          # Variables rather than flags, so that `kubectl exec POD -- paramd status` has them too.
          env:
            - name: PARAMD_SHARD
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            - {name: PARAMD_PEERS, value: {{ include "paramd.peers" . | quote }}}
            - {name: PARAMD_ADDRESS, value: "{{ include "paramd.host" . }}:7070"}
            - {name: PARAMD_LISTEN, value: "0.0.0.0:7070"}
            - {name: PARAMD_HTTP_LISTEN, value: "0.0.0.0:7071"}
            - {name: PARAMD_DATA_DIR, value: /data}
            - {name: PARAMD_DEVICE, value: {{ if .Values.gpu.enabled }}cuda{{ else }}cpu{{ end }}}
            - {name: PARAMD_STOP_TIMEOUT, value: {{ .Values.stopTimeout | quote }}}
            - {name: PARAMD_LOG_FORMAT, value: {{ .Values.logFormat }}}
            - {name: PARAMD_TOKEN_FILE, value: /etc/paramd/auth/token}
            - {name: PARAMD_READ_TOKEN_FILE, value: /etc/paramd/auth/read-token}
            {{- if $tls }}
            - {name: PARAMD_TLS_CERT, value: /etc/paramd/tls/tls.crt}
            - {name: PARAMD_TLS_KEY, value: /etc/paramd/tls/tls.key}
            - {name: PARAMD_TLS_CA, value: /etc/paramd/tls/ca.crt}
            {{- else }}
            - {name: PARAMD_INSECURE, value: "1"}
            {{- end }}
            {{- if .Values.tls.mutual }}
            - {name: PARAMD_TLS_CLIENT_CA, value: /etc/paramd/tls/ca.crt}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 7070}
            - {name: http, containerPort: 7071}
          resources: {{- toYaml $resources | nindent 12 }}
          securityContext: {{- include "paramd.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: auth, mountPath: /etc/paramd/auth, readOnly: true}
            {{- if $tls }}
            - {name: tls, mountPath: /etc/paramd/tls, readOnly: true}
            {{- end }}
      volumes:
        - name: auth
          secret:
            secretName: {{ include "paramd.tokenSecret" . | quote }}
        {{- if $tls }}
        - name: tls
          secret:
            secretName: {{ $tls | quote }}
            # Not the CA's key.
            items: [{key: ca.crt, path: ca.crt}, {key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]
        {{- end }}
        {{- with .Values.persistence.sharedClaim }}
        - name: data
          persistentVolumeClaim:
            claimName: {{ quote . }}
        {{- end }}
  {{- if not .Values.persistence.sharedClaim }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.persistence.size | default (include "paramd.volumeSize" .) | quote }}
  {{- end }}
