apiVersion: 1
providers:
  - name: Millpond
    type: file
    options: { path: /etc/grafana/provisioning/dashboards }
