# The base, with a GPU each for the replay server and the learner. It trains pong, whose CNN uses
# the card, so build the actors' image with --build-arg PACKAGES=envpool.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
configMapGenerator:
  - name: millpond-run
    behavior: merge
    literals:
      - MILLPOND_CONFIG=pong
      - MILLPOND_OUT=/runs/pong
patches:
  - path: gpu.yaml
    target: { kind: StatefulSet|Job }
