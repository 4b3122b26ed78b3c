# Ranks talk with no token and no TLS, on ports that they choose. So only they may reach each other.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: millpond-learner
  labels: { app.kubernetes.io/name: millpond }
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: millpond, app.kubernetes.io/component: learner }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: millpond, app.kubernetes.io/component: learner }
    - ports: [{ port: 9420 }] # Prometheus may scrape from anywhere
