# The learner as two ranks, each in a pod of its own. docs/kubernetes.md shows how to have more.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [service.yaml, network-policy.yaml]
patches:
  - path: learner.yaml
