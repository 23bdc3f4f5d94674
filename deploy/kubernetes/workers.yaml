apiVersion: apps/v1
kind: Deployment
metadata:
  name: stream-bandit
spec:
  # Workers beyond the number of request partitions stand by.
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  minReadySeconds: 10
  selector:
    matchLabels:
      app.kubernetes.io/name: stream-bandit
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: stream-bandit
        app.kubernetes.io/component: worker
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      # On SIGTERM a worker delivers its decisions, checkpoints and hands its shards over.
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      # A service named stream-bandit-metrics would otherwise set the metrics port, to a URL.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: stream-bandit
              app.kubernetes.io/component: worker
      initContainers:
        # Numba reads its cache only from a directory that it can write to.
        - name: copy-kernels
          image: stream-bandit
          command: [cp, -R, /var/cache/stream-bandit/., /kernels]
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            limits: {memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: kernels, mountPath: /kernels}
      containers:
        - name: worker
          image: stream-bandit
          args: [run, --metrics-host, 0.0.0.0, --metrics-port, "9464"]
          envFrom:
            - configMapRef: {name: stream-bandit}
            - secretRef: {name: stream-bandit}
          ports:
            - {name: metrics, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          # No CPU limit: throttling would stall batches. Memory grows with the request rate times the click window.
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: kernels, mountPath: /var/cache/stream-bandit}
      volumes:
        - {name: kernels, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: stream-bandit
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: stream-bandit
      app.kubernetes.io/component: worker
