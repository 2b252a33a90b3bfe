apiVersion: 1
providers:
  - name: warptape
    type: file
    options:
      path: /etc/grafana/dashboards
