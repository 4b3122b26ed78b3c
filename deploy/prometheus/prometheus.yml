global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [rules.yml]

# A service's name resolves to each of its replicas. Actors on other machines need nothing here:
# the replay server reports on them.
scrape_configs:
  - job_name: replay-server
    dns_sd_configs:
      - { names: [replay-server], type: A, port: 9420, refresh_interval: 5s }
  - job_name: learner
    dns_sd_configs:
      - { names: [learner], type: A, port: 9420, refresh_interval: 5s }
  - job_name: actor
    dns_sd_configs:
      - { names: [actor], type: A, port: 9420, refresh_interval: 5s }
