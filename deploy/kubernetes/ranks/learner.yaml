# Only rank 0 uses the run's folder, but a Job gives all its pods the same volumes.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: { name: millpond-runs }
spec:
  accessModes: [ReadWriteMany]
---
apiVersion: batch/v1
kind: Job
metadata: { name: millpond-learner }
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    spec:
      subdomain: millpond-learner
      containers:
        - name: millpond
          command:
            - torchrun
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=millpond-learner-0.millpond-learner
            - --master-port=29500
            - --no-python
            - millpond
          env:
            - { name: PET_NNODES, value: "2" } # torchrun's --nnodes, which must equal completions
          volumeMounts:
            - { name: shm, mountPath: /dev/shm } # NCCL needs more than a container's 64 MB
      volumes:
        - name: shm
          emptyDir: { medium: Memory }
