{{- define "fedmq.services" -}}
{{- $port := include "fedmq.port" . -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "fedmq.name" . }}
  labels: {{- include "fedmq.labels" . | nindent 4 }}
  annotations: {{- toYaml .Values.service.annotations | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "fedmq.selector" . | nindent 4 }}
  ports:
    {{- /* Sites expect the bulk channel on the control port + 1, so node ports are explicit. */}}
    {{- range $offset, $channel := list "control" "bulk" }}
    - name: {{ $channel }}
      targetPort: {{ $channel }}
      port: {{ add $port $offset }}
      {{- if eq $.Values.service.type "NodePort" }}
      nodePort: {{ add $port $offset }}
      {{- end }}
    {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "fedmq.name" . }}-pods
  labels: {{- include "fedmq.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "fedmq.selector" . | nindent 4 }}
  ports: [{name: http, port: 7702, targetPort: http}]
{{- end -}}
