apiVersion: apps/v1
kind: Deployment
metadata: { name: any }
spec:
  template:
    spec:
      containers:
        - name: millpond
          env:
            - { name: MILLPOND_TLS_CA, value: /etc/millpond/ca/ca.crt }
          volumeMounts:
            - { name: ca, mountPath: /etc/millpond/ca, readOnly: true }
      volumes:
        - name: ca
          secret:
            secretName: millpond-tls
            items: [{ key: ca.crt, path: ca.crt }] # only the server gets the key
