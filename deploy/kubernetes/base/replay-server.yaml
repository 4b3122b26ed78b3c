apiVersion: v1
kind: Service
metadata:
  name: millpond-server
spec:
  clusterIP: None
  selector: { app.kubernetes.io/component: replay-server }
  ports:
    - { name: grpc, port: 7420 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: millpond-server
spec:
  serviceName: millpond-server
  replicas: 1
  selector:
    matchLabels: { app.kubernetes.io/component: replay-server }
  template:
    metadata:
      labels: { app.kubernetes.io/component: replay-server }
    spec:
      terminationGracePeriodSeconds: 300 # for its last snapshot
      containers:
        - name: millpond
          args: [replay-server, --listen=0.0.0.0:7420, --health=0.0.0.0:7421]
          envFrom:
            - configMapRef: { name: millpond-common }
            - configMapRef: { name: millpond-run }
          ports:
            - { name: grpc, containerPort: 7420 }
            - { name: health, containerPort: 7421 }
          # Kubernetes' gRPC probes cannot use TLS, so they have a port of their own.
          startupProbe:
            grpc: { port: 7421, service: millpond.v1.Replay }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 300 # it restores before it listens
          readinessProbe:
            grpc: { port: 7421, service: millpond.v1.Replay }
            timeoutSeconds: 5
          livenessProbe:
            grpc: { port: 7421 }
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: { cpu: "1", memory: 2Gi }
          volumeMounts:
            - { name: runs, mountPath: /runs }
  volumeClaimTemplates:
    - metadata: { name: runs }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 10Gi }
