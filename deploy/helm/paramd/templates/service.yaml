apiVersion: v1
kind: Service
metadata:
  name: {{ include "paramd.name" . }}
  labels: {{- include "paramd.shardLabels" . | nindent 4 }}
spec:
  clusterIP: None
  # Shards must find each other before they can become ready.
  publishNotReadyAddresses: true
  selector: {{- include "paramd.shardLabels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7070, targetPort: grpc}
    - {name: http, port: 7071, targetPort: http}
