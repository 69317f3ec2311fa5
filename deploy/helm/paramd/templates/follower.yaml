{{- if .Values.follower.enabled }}
{{- $name := include "paramd.followerName" . }}
{{- $sharded := gt (int .Values.follower.shards) 1 }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "paramd.followerLabels" . | nindent 4 }}
spec:
  replicas: {{ mul .Values.follower.shards .Values.follower.replicas }}
  serviceName: {{ $name }}-pods
  podManagementPolicy: Parallel
  # A shard with another list of peers would never become ready, so shards restart together.
  updateStrategy:
    type: {{ if $sharded }}OnDelete{{ else }}RollingUpdate{{ end }}
  selector:
    matchLabels: {{- include "paramd.followerLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "paramd.followerLabels" . | nindent 8 }}
        {{ include "paramd.name" . }}-client: "true"
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "paramd.pod" . | nindent 6 }}
      automountServiceAccountToken: false
      {{- range $key := list "priorityClassName" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
      {{- with get $.Values.follower $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: follower
          {{- include "paramd.image" . | nindent 10 }}
          command: [paramd, serve]
          {{- with .Values.follower.extraArgs }}
          args: {{ toJson . }}
          {{- end }}
          {{- include "paramd.probes" . | nindent 10 }}
          env:
            - {name: PARAMD_FOLLOW, value: {{ include "paramd.address" . | quote }}}
            {{- with .Values.follower.jobs }}
            - {name: PARAMD_FOLLOW_JOBS, value: {{ join "," . | quote }}}
            {{- end }}
            - {name: PARAMD_DEVICE, value: cpu}
            {{- if $sharded }}
            - name: PARAMD_SHARD
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            - {name: PARAMD_PEERS, value: {{ include "paramd.followerPeers" . | quote }}}
            - {name: PARAMD_TOKEN_FILE, value: /etc/paramd/auth/token}
            - {name: PARAMD_READ_TOKEN_FILE, value: /etc/paramd/auth/read-token}
            {{- else }}
            - {name: PARAMD_TOKEN_FILE, value: /etc/paramd/auth/read-token}
            {{- end }}
            {{- include "paramd.serverEnvironment" . | nindent 12 }}
            {{- with .Values.follower.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 7070}
            - {name: http, containerPort: 7071}
          resources: {{- toYaml .Values.follower.resources | nindent 12 }}
          securityContext: {{- include "paramd.containerSecurity" . | nindent 12 }}
          volumeMounts: {{- include "paramd.serverMounts" . | nindent 12 }}
            {{- with .Values.follower.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        # Only for the rows that do not fit in memory. A new pod loads its jobs again.
        - {name: data, emptyDir: {}}
        - name: auth
          secret:
            secretName: {{ include "paramd.tokenSecret" . | quote }}
            {{- if not $sharded }}
            # Only shards need the read-write token, to call each other.
            items: [{key: read-token, path: read-token}]
            {{- end }}
        {{- include "paramd.tlsVolume" . | nindent 8 }}
        {{- with .Values.follower.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "paramd.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "paramd.followerLabels" . | nindent 4 }}
    {{- if $sharded }}
    # A client keeps this address for the shard that answers, and learns the others' from it.
    apps.kubernetes.io/pod-index: "0"
    {{- end }}
  ports:
    - {name: grpc, port: 7070, targetPort: grpc}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-pods
  labels: {{- include "paramd.followerLabels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "paramd.followerLabels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7070, targetPort: grpc}
    - {name: http, port: 7071, targetPort: http}
{{- if and .Values.podDisruptionBudget.enabled (gt (int .Values.follower.replicas) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- include "paramd.followerLabels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "paramd.followerLabels" . | nindent 6 }}
{{- end }}
{{- end }}
