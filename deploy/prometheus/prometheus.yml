# An example. Put your portal's address into `targets`, and a token into the file gpuyard-token:
#   gpuyard-server token NAME --scope metrics > gpuyard-token
rule_files:
  - alerts.yml

scrape_configs:
  - job_name: gpuyard
    scrape_interval: 30s
    scheme: http # https behind a TLS proxy
    authorization:
      credentials_file: gpuyard-token
    static_configs:
      - targets: ["127.0.0.1:8000"]
