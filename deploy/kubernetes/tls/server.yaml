apiVersion: apps/v1
kind: StatefulSet
metadata: { name: millpond-server }
spec:
  template:
    spec:
      containers:
        - name: millpond
          env:
            - { name: MILLPOND_TLS_CERT, value: /etc/millpond/tls/tls.crt }
            - { name: MILLPOND_TLS_KEY, value: /etc/millpond/tls/tls.key }
          volumeMounts:
            - { name: tls, mountPath: /etc/millpond/tls, readOnly: true }
      volumes:
        - name: tls
          secret: { secretName: millpond-tls }
