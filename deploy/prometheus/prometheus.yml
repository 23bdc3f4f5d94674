# For compose.yaml, where the name "worker" resolves to every worker.
global:
  scrape_interval: 10s
  evaluation_interval: 10s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: stream-bandit
    dns_sd_configs:
      - {names: [worker], type: A, port: 9464}
