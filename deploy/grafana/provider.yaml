apiVersion: 1
providers:
  - {name: stream-bandit, type: file, options: {path: /etc/grafana/dashboards}}
