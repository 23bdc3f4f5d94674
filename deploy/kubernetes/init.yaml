# Migrates the tables and creates missing topics. Until it has, new workers exit and are restarted.
apiVersion: batch/v1
kind: Job
metadata:
  name: stream-bandit-init
spec:
  ttlSecondsAfterFinished: 600
  template:
    metadata:
      labels:
        app.kubernetes.io/name: stream-bandit
        app.kubernetes.io/component: init
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: init
          image: stream-bandit
          args: [init, --partitions, "8", --no-compile]
          envFrom:
            - configMapRef: {name: stream-bandit}
            - secretRef: {name: stream-bandit}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: kernels, mountPath: /var/cache/stream-bandit}
      volumes:
        - {name: kernels, emptyDir: {}}
