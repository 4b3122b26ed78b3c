apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: millpond
spec:
  jobLabel: app.kubernetes.io/component
  selector:
    matchLabels: { app.kubernetes.io/name: millpond }
  podMetricsEndpoints:
    - { port: metrics, interval: 10s }
