# docs/kubernetes.md has the steps. The Secret "millpond-token" is yours to make.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [replay-server.yaml, learner.yaml, actor.yaml]
labels:
  - pairs: { app.kubernetes.io/name: millpond }
    includeSelectors: true
configMapGenerator:
  - name: millpond-run
    literals:
      - MILLPOND_CONFIG=cartpole
      - MILLPOND_OUT=/runs/cartpole
  - name: millpond-common
    literals:
      - MILLPOND_SERVER=millpond-server:7420
      - MILLPOND_METRICS=0.0.0.0:9420
      - MILLPOND_TOKEN_FILE=/etc/millpond/token/token
patches:
  - path: pod.yaml
    target: { kind: StatefulSet|Job|Deployment }
