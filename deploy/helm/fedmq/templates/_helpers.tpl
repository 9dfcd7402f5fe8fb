{{/* A label has at most 63 characters: 36 here, up to 16 for a leaf, and an 11-character revision suffix. */}}
{{- define "fedmq.name" -}}
{{- $name := contains "fedmq" .Release.Name | ternary .Release.Name (printf "%s-fedmq" .Release.Name) -}}
{{- $name | trunc 36 | trimSuffix "-" }}{{ with .leaf }}-{{ . }}{{ end -}}
{{- end -}}

{{- define "fedmq.keysSecret" -}}
{{- .Values.keysSecret | default (printf "%s-keys" (include "fedmq.name" (.root | default .))) -}}
{{- with .leaf }}-{{ . }}{{ end -}}
{{- end -}}

{{- define "fedmq.selector" -}}
app.kubernetes.io/name: fedmq
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: {{ with .leaf }}leaf-{{ . }}{{ else }}root{{ end }}
{{- end -}}

{{- define "fedmq.labels" -}}
{{ include "fedmq.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "fedmq.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
resources: {{- toYaml .Values.resources | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: data, mountPath: /data}
  - {name: keys, mountPath: /keys, readOnly: true}
  - {name: settings, mountPath: /settings, readOnly: true}
{{- end -}}

{{/* Node ports are cluster-wide, so each leaf uses the next two. */}}
{{- define "fedmq.port" -}}
{{- $port := .Values.service.port -}}
{{- range $index, $leaf := .Values.leaves -}}
{{- if and (eq $.Values.service.type "NodePort") (eq $leaf ($.leaf | default "")) -}}
{{- $port = add $port (mul 2 (add1 $index)) -}}
{{- end -}}
{{- end -}}
{{- $port -}}
{{- end -}}

{{- define "fedmq.tunnelHost" -}}
{{- with .leaf }}{{ . }}.{{ end }}{{ .Values.tunnel.ingress.host -}}
{{- end -}}

{{/* The address to which this broker's sites connect. */}}
{{- define "fedmq.address" -}}
{{- if .Values.tunnel.ingress.host -}}
http{{ if .Values.tunnel.ingress.tlsSecret }}s{{ end }}://{{ include "fedmq.tunnelHost" . }}
{{- else -}}
{{- $clusterHost := printf "%s.%s.svc" (include "fedmq.name" .) .Release.Namespace -}}
{{ eq .Values.service.type "ClusterIP" | ternary $clusterHost "HOST" }}:{{ include "fedmq.port" . }}
{{- end -}}
{{- end -}}
