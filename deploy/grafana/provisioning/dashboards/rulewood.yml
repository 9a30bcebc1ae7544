apiVersion: 1
providers:
  - name: Rulewood
    type: file
    options:
      path: /etc/grafana/dashboards
