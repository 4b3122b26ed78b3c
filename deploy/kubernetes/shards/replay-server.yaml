apiVersion: apps/v1
kind: StatefulSet
metadata: { name: millpond-server }
spec:
  replicas: 2
  podManagementPolicy: Parallel # no shard needs another
  template:
    spec:
      containers:
        - name: millpond
          env:
            - name: POD_INDEX
              valueFrom:
                fieldRef: { fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']" }
            - { name: MILLPOND_SHARD, value: $(POD_INDEX)/2 }
