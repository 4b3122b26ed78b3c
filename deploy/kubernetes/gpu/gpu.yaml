apiVersion: batch/v1
kind: Job
metadata: { name: any }
spec:
  template:
    spec:
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: millpond
          image: millpond:cuda
          resources:
            limits: { nvidia.com/gpu: "1" }
