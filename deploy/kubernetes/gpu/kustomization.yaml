# The base, with a GPU for the learner. It trains pong, whose CNN uses the card, so build the actors'
# image with --build-arg PACKAGES=envpool. The server gets none: two pods cannot share a card's
# memory, and a table that the learner cannot map is faster on the host.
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
    target: { kind: Job }
