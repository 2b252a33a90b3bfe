global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: warptape
    static_configs:
      - targets: ["warptape:8750"]
