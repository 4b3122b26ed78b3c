# The replay server as two shards. docs/kubernetes.md shows how to have more.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: millpond-common
    behavior: merge
    literals:
      - MILLPOND_SERVER=millpond-server-0.millpond-server:7420,millpond-server-1.millpond-server:7420
patches:
  - path: replay-server.yaml
