{{- define "fedmq.statefulset" -}}
{{- $name := include "fedmq.name" . -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "fedmq.labels" . | nindent 4 }}
spec:
  replicas: 1 # a broker has exclusive use of its state directory
  # With OrderedReady, an upgrade never replaces a pod that is not ready.
  podManagementPolicy: Parallel
  serviceName: {{ $name }}-pods
  selector:
    matchLabels: {{- include "fedmq.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "fedmq.labels" . | nindent 8 }}
      annotations:
        checksum/settings: {{ include "fedmq.configmap" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      automountServiceAccountToken: false
      # A Service named "fedmq" would set variables that begin with FEDMQ_.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 7700
        runAsGroup: 7700
        fsGroup: 7700
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: prepare
          {{- include "fedmq.container" . | nindent 10 }}
          # Symlinks keep the secrets off the volume and out of its snapshots.
          command:
            - sh
            - -ec
            - |
              ln -sf /keys/broker.key /keys/http.token /settings/broker.yaml /data
              if [ ! -e /data/roster.json ]; then
                # No chmod, which fails on a volume with a fixed owner, such as Azure Files.
                (umask 077; cat /keys/roster.json >/data/roster.new)
                sync /data/roster.new
                mv /data/roster.new /data/roster.json
              fi
      containers:
        - name: broker
          {{- include "fedmq.container" . | nindent 10 }}
          args: [broker, /data]
          {{- if .leaf }}
          env:
            - name: FEDMQ_ADDRESS
              value: {{ include "fedmq.name" .root }}:{{ .Values.service.port }}
            # The default path is next to upstream.kit, on the read-only Secret.
            - {name: FEDMQ_RECEIPTS, value: /data/upstream.receipts}
          {{- end }}
          ports:
            - {name: control, containerPort: 7700}
            - {name: bulk, containerPort: 7701}
            - {name: http, containerPort: 7702}
            {{- if .Values.tunnel.enabled }}
            - {name: tunnel, containerPort: 7703}
            {{- end }}
          startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 2, failureThreshold: 150}
          readinessProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 5, failureThreshold: 6}
      volumes:
        - name: keys
          secret:
            secretName: {{ include "fedmq.keysSecret" . }}
            defaultMode: 0440
            items:
              - {key: broker.key, path: broker.key}
              - {key: roster.json, path: roster.json}
              - {key: http.token, path: http.token}
              {{- if .leaf }}
              - {key: upstream.kit, path: upstream.kit}
              {{- end }}
        - name: settings
          configMap: {name: {{ $name }}}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with pick .Values "nodeSelector" "tolerations" "affinity" }}{{ toYaml . | nindent 6 }}{{ end }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.storage.size | quote }}}
{{- end -}}
