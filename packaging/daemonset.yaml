# Set the image, the selector and the collector. Its namespace must allow hostPID and hostPath.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: skillspy-agent
  labels:
    app.kubernetes.io/name: skillspy-agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: skillspy-agent
  template:
    metadata:
      labels:
        app.kubernetes.io/name: skillspy-agent
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      hostPID: true
      automountServiceAccountToken: false
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - key: kubernetes.io/arch
                    operator: In
                    values: [amd64, arm64]
      containers:
        - name: agent
          image: skillspy:0.1.0
          args:
            - agent
            - --cgroup=kubepods*
            # A pod's own cgroup, should the agent not find the names above its cgroup namespace.
            - --cgroup=pod*-*-*
            - --command=REPLACE-WITH-YOUR-SKILL
            - --metrics=0.0.0.0:9464
            - --dir=/var/lib/skillspy
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: NODE_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
            - name: OTEL_RESOURCE_ATTRIBUTES
              value: host.name=$(NODE_NAME),k8s.node.name=$(NODE_NAME)
            - name: OTEL_EXPORTER_OTLP_ENDPOINT
              value: http://$(NODE_IP):4318
          ports:
            - name: metrics
              containerPort: 9464
          readinessProbe:
            httpGet:
              path: /metrics
              port: metrics
          resources:
            requests:
              cpu: 100m
              memory: 256Mi
            limits:
              memory: 2Gi
          securityContext:
            # Kubernetes gives added capabilities only to root.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              # Add SYS_ADMIN before Linux 6.6, or where kernel.perf_event_paranoid is above 2.
              add: [BPF, PERFMON, SYS_PTRACE, DAC_READ_SEARCH]
            seccompProfile:
              type: RuntimeDefault
            # The default profile lets a container read only processes under that same profile.
            appArmorProfile:
              type: Unconfined
          volumeMounts:
            - name: recordings
              mountPath: /var/lib/skillspy
      volumes:
        - name: recordings
          hostPath:
            path: /var/lib/skillspy
            type: DirectoryOrCreate
