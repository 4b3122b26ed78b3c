# TLS from the Secret "millpond-tls", with the keys tls.crt, tls.key and ca.crt.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: client.yaml
    target: { kind: StatefulSet|Job|Deployment }
  - path: server.yaml
