{{- include "paramd.checkValues" . }}
{{- $resources := deepCopy .Values.resources }}
{{- if .Values.gpu.enabled }}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpu.resource 1)) }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "paramd.name" . }}
  labels: {{- include "paramd.shardLabels" . | nindent 4 }}
  annotations:
    paramd/serving-shards: {{ .Values.shards | quote }}
    {{- with .Values.replicas }}
    paramd/replicas: {{ quote . }}
    {{- end }}
spec:
  replicas: {{ .Values.shards }}
  serviceName: {{ include "paramd.name" . }}
  # No job runs until all shards do, so none should wait for another.
  podManagementPolicy: Parallel
  updateStrategy:
    {{- if include "paramd.restartsTogether" . }}
    # A rolling update would wait for ever: shard 0 refuses a shard of another version.
    type: OnDelete
    {{- else }}
    # A pod hands over before it stops, and the next waits until it is in sync again.
    type: RollingUpdate
    {{- end }}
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
      automountServiceAccountToken: {{ not (empty .Values.replicas) }}
      # Always stated, since Kubernetes keeps the last one if the field goes.
      serviceAccountName: {{ include "paramd.serviceAccount" . | quote }}
      {{- if .Values.topologySpreadConstraints }}
      topologySpreadConstraints:
        {{- $shards := dict "labelSelector" (dict "matchLabels" (include "paramd.shardLabels" . | fromYaml)) }}
        {{- range .Values.topologySpreadConstraints }}
        - {{ ternary . (merge (deepCopy .) $shards) (hasKey . "labelSelector") | toJson }}
        {{- end }}
      {{- else if .Values.replicas }}
      topologySpreadConstraints:
        {{- range $key := list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ $key }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "paramd.shardLabels" $ | nindent 14 }}
        {{- end }}
      {{- end }}
      terminationGracePeriodSeconds: {{ add .Values.stopTimeout 30 }}
      {{- range $key := list "priorityClassName" "runtimeClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: shard
          {{- include "paramd.image" . | nindent 10 }}
          command: [paramd, serve]
          {{- with .Values.extraArgs }}
          args: {{ toJson . }}
          {{- end }}
          {{- include "paramd.probes" . | nindent 10 }}
          # Variables rather than flags, so that `kubectl exec POD -- paramd status` has them too.
          env:
            - name: PARAMD_SHARD
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            {{- if .Values.replicas }}
            - {name: PARAMD_CLUSTER, value: kubernetes/{{ include "paramd.mapName" . }}}
            - {name: PARAMD_REPLICAS, value: {{ .Values.replicas | quote }}}
            {{- with .Values.partitions }}
            - {name: PARAMD_PARTITIONS, value: {{ quote . }}}
            {{- end }}
            - name: PARAMD_NODES
              valueFrom:
                configMapKeyRef: {name: {{ include "paramd.mapName" . }}, key: shards}
            - name: PARAMD_ADVERTISE
              value: {{ include "paramd.name" . }}-$(PARAMD_SHARD).{{ include "paramd.domain" . }}:7070
            - name: PARAMD_MACHINE
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            # Empty unless Kubernetes copies this label from nodes to their pods.
            - name: PARAMD_ZONE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['topology.kubernetes.io/zone']
            {{- else }}
            - {name: PARAMD_PEERS, value: {{ include "paramd.firstPods" (list . .Values.shards) | quote }}}
            {{- end }}
            - {name: PARAMD_ADDRESS, value: {{ include "paramd.address" . | quote }}}
            - {name: PARAMD_DEVICE, value: {{ if .Values.gpu.enabled }}cuda{{ else }}cpu{{ end }}}
            - {name: PARAMD_STOP_TIMEOUT, value: {{ .Values.stopTimeout | quote }}}
            - {name: PARAMD_TOKEN_FILE, value: /etc/paramd/auth/token}
            - {name: PARAMD_READ_TOKEN_FILE, value: /etc/paramd/auth/read-token}
            {{- include "paramd.serverEnvironment" . | nindent 12 }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 7070}
            - {name: http, containerPort: 7071}
          resources: {{- toYaml $resources | nindent 12 }}
          securityContext: {{- include "paramd.containerSecurity" . | nindent 12 }}
          volumeMounts: {{- include "paramd.serverMounts" . | nindent 12 }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: auth
          secret:
            secretName: {{ include "paramd.tokenSecret" . | quote }}
        {{- include "paramd.tlsVolume" . | nindent 8 }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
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
