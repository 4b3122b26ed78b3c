# The base, with a GPU each for the replay server and the learner.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
patches:
  - path: gpu.yaml
    target: { kind: StatefulSet|Job }
