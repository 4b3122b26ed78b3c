apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: millpond-runs
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 10Gi }
---
apiVersion: batch/v1
kind: Job
metadata:
  name: millpond-learner
spec:
  backoffLimit: 20
  podFailurePolicy:
    rules:
      - action: Ignore # an eviction is no fault of the run's
        onPodConditions: [{ type: DisruptionTarget, status: "True" }]
      - action: FailJob # a wrong config or token
        onExitCodes: { operator: In, values: [2] }
  template:
    metadata:
      labels: { app.kubernetes.io/component: learner }
    spec:
      restartPolicy: Never
      containers:
        - name: millpond
          args: [learner]
          envFrom:
            - configMapRef: { name: millpond-common }
            - configMapRef: { name: millpond-run }
          resources:
            requests: { cpu: "1", memory: 2Gi }
          volumeMounts:
            - { name: runs, mountPath: /runs }
      volumes:
        - name: runs
          persistentVolumeClaim: { claimName: millpond-runs }
