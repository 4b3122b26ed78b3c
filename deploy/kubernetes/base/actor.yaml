apiVersion: apps/v1
kind: Deployment
metadata:
  name: millpond-actor
spec:
  # No replicas here, so that applying this again does not undo `kubectl scale`.
  selector:
    matchLabels: { app.kubernetes.io/component: actor }
  template:
    metadata:
      labels: { app.kubernetes.io/component: actor }
    spec:
      containers:
        - name: millpond
          args: [actor, --linger] # a Deployment would restart an actor that left with the run
          envFrom:
            - configMapRef: { name: millpond-common }
          readinessProbe:
            httpGet: { path: /metrics, port: metrics }
            timeoutSeconds: 5
          resources:
            requests: { cpu: "1", memory: 1Gi }
