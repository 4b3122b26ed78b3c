# What the pods of all three services share.
apiVersion: apps/v1
kind: Deployment
metadata: { name: any }
spec:
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9420"
    spec:
      enableServiceLinks: false # their variables would start with MILLPOND_, as settings do
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: millpond
          image: millpond:cpu
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          ports:
            - { name: metrics, containerPort: 9420 }
          volumeMounts:
            - { name: token, mountPath: /etc/millpond/token, readOnly: true }
      volumes:
        - name: token
          secret: { secretName: millpond-token }
