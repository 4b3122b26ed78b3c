# Gives rank 0 the name at which the others find it.
apiVersion: v1
kind: Service
metadata:
  name: millpond-learner
  labels: { app.kubernetes.io/name: millpond }
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: millpond, app.kubernetes.io/component: learner }
  ports:
    - { name: torchrun, port: 29500 }
