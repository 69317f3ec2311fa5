{{- define "paramd.workerPod" -}}
automountServiceAccountToken: false
{{ include "paramd.pod" . }}
restartPolicy: Never
{{- range $key := list "serviceAccountName" "priorityClassName" "runtimeClassName" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
{{- with get $.Values.worker $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
containers:
  - name: worker
    image: {{ .Values.worker.image | quote }}
    imagePullPolicy: {{ .Values.image.pullPolicy }}
    # Each pod has a torchrun of its own, so that any can be lost and replaced while the rest go on.
    # Workers meet at the shards, and need only their ranks in the whole Job.
    command:
      - torchrun
      - --standalone
      - --nproc-per-node={{ .Values.worker.processesPerPod }}
      - --no-python
      - sh
      - -c
      - |
        export RANK=$((JOB_COMPLETION_INDEX * LOCAL_WORLD_SIZE + LOCAL_RANK))
        export WORLD_SIZE={{ mul .Values.worker.pods .Values.worker.processesPerPod }}
        unset MASTER_ADDR
        exec python "$@"
      - worker
    args: {{ toJson .Values.worker.script }}
    env:
      - {name: HOME, value: /tmp}
      # PyTorch would start a thread for each core of the node.
      - {name: OMP_NUM_THREADS, value: {{ .Values.worker.threadsPerProcess | quote }}}
      - {name: PARAMD_ADDRESS, value: {{ include "paramd.address" . | quote }}}
      {{- if .Values.insecure }}
      - {name: PARAMD_TOKEN_FILE, value: /etc/paramd/token}
      - {name: PARAMD_INSECURE, value: "1"}
      {{- else }}
      - {name: PARAMD_CREDENTIALS, value: /etc/paramd}
      {{- end }}
      {{- with .Values.worker.timeout }}
      - {name: PARAMD_TIMEOUT, value: {{ toJson . | quote }}}
      {{- end }}
      {{- if .Values.tls.mutual }}
      - {name: PARAMD_TLS_CERT, value: /etc/paramd/tls.crt}
      - {name: PARAMD_TLS_KEY, value: /etc/paramd/tls.key}
      {{- end }}
      {{- with .Values.worker.extraEnv }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
    resources: {{- toYaml .Values.worker.resources | nindent 6 }}
    securityContext: {{- include "paramd.containerSecurity" . | nindent 6 }}
    volumeMounts:
      - {name: credentials, mountPath: /etc/paramd, readOnly: true}
      - {name: tmp, mountPath: /tmp}
      {{- with .Values.worker.extraVolumeMounts }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
volumes:
  {{- with .Values.worker.extraVolumes }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  - {name: tmp, emptyDir: {}}
  - name: credentials
    projected:
      sources:
        - secret:
            name: {{ include "paramd.tokenSecret" . | quote }}
            items: [{key: token, path: token}]
        {{- with include "paramd.tlsSecret" . }}
        - secret:
            name: {{ quote . }}
            items: [{key: ca.crt, path: ca.crt}]
        {{- end }}
        {{- if .Values.tls.mutual }}
        - secret:
            name: {{ .Values.worker.tlsSecret | quote }}
            items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]
        {{- end }}
{{- end }}

{{- if .Values.worker.enabled }}
{{- $pod := include "paramd.workerPod" . }}
apiVersion: batch/v1
kind: Job
metadata:
  # A Job's pods cannot be changed, so other settings make another Job.
  name: {{ include "paramd.name" . }}-worker-{{ sha256sum $pod | trunc 6 }}
  labels: {{- include "paramd.workerLabels" . | nindent 4 }}
spec:
  completionMode: Indexed
  completions: {{ .Values.worker.pods }}
  parallelism: {{ .Values.worker.pods }}
  backoffLimit: {{ .Values.worker.backoffLimit }}
  # An eviction is not the program's fault.
  podFailurePolicy:
    rules:
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}
  template:
    metadata:
      labels:
        {{- include "paramd.workerLabels" . | nindent 8 }}
        {{ include "paramd.name" . }}-client: "true"
    spec: {{- $pod | nindent 6 }}
{{- end }}
