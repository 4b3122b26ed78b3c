# docker compose up --scale actor=4
#
# docs/compose.md lists the variables, and the files under deploy/ for GPUs, ranks, shards and more machines.
name: millpond

x-service: &service
  image: ${MILLPOND_IMAGE:-millpond:cpu}
  pull_policy: never # the replay server's section builds it, once, for all three
  init: true
  # Docker cannot tell a wrong config from a crash, so both get this many more tries.
  restart: on-failure:${MILLPOND_RESTARTS:-5}
  stop_grace_period: 30s
  working_dir: /files
  secrets: [token, tls-ca]
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  logging: &logging
    driver: local # rotates, where the default grows for as long as the run lasts
  healthcheck:
    test: [CMD, python, /src/deploy/healthcheck.py]
    interval: 5s
    timeout: 10s
    start_period: 2m

# MILLPOND_FILES is mounted as /files. The clone is not the default, since it may hold .env and keys:
# only its examples are, as /files/examples.
x-files: &files ${MILLPOND_FILES:-./examples}:/files/examples${MILLPOND_FILES:+/..}:ro

# A variable with no value is passed on from your shell or from .env, if it is set there.
x-common: &common
  MILLPOND_METRICS: 0.0.0.0:9420
  MILLPOND_PLUGIN:
  MILLPOND_LIBRARY:
  MILLPOND_TOKEN:
  MILLPOND_TOKEN_FILE: ${MILLPOND_TOKEN_FILE:+/run/secrets/token}
  MILLPOND_SHARED_TOKEN_FILE: /sockets/token # the server makes it, if it is given no token
  MILLPOND_SHARED_MEMORY:
  MILLPOND_SOCKET_FOLDER: /sockets # where containers find each other, to share memory

x-run: &run
  MILLPOND_CONFIG: ${MILLPOND_CONFIG:-cartpole}
  MILLPOND_OUT: /runs/${MILLPOND_RUN:-${MILLPOND_CONFIG:-cartpole}}
  MILLPOND_ENV:
  MILLPOND_STEPS:
  MILLPOND_UNTIL_RETURN:
  MILLPOND_SEED:
  MILLPOND_FROM:
  MILLPOND_SET:

x-client: &client
  MILLPOND_SERVER: replay-server:7420
  MILLPOND_RECONNECT_TIMEOUT:
  MILLPOND_TLS_CA: ${MILLPOND_TLS_CA:+/run/secrets/tls-ca}
  MILLPOND_TLS_NAME:

services:
  replay-server:
    <<: *service
    build:
      context: .
      dockerfile: deploy/Dockerfile
      args:
        PACKAGES: ${MILLPOND_PACKAGES:-}
    command: replay-server
    stop_grace_period: 5m # for its last snapshot
    environment:
      <<: [*common, *run, *client] # as a client too, for `docker compose exec ... millpond status`
      MILLPOND_LISTEN: 0.0.0.0:7420
      MILLPOND_HEALTH: 0.0.0.0:7421
      MILLPOND_SHARD:
      MILLPOND_TLS_CERT: ${MILLPOND_TLS_CERT:+/run/secrets/tls-cert}
      MILLPOND_TLS_KEY: ${MILLPOND_TLS_KEY:+/run/secrets/tls-key}
    secrets: [token, tls-ca, tls-cert, tls-key]
    ports: ["127.0.0.1:${MILLPOND_PORT:-7420}:7420"]
    volumes: [*files, runs:/runs, sockets:/sockets]

  learner:
    <<: *service
    command: learner
    environment:
      <<: [*common, *run, *client]
      MILLPOND_NAME:
    volumes: [*files, runs:/runs, sockets:/sockets]
    depends_on: &server
      replay-server: { condition: service_healthy }

  actor:
    <<: *service
    command: actor
    environment:
      <<: [*common, *client]
      MILLPOND_LANES:
      MILLPOND_RUNNER:
      MILLPOND_WORKERS:
    volumes: [*files, sockets:/sockets]
    depends_on: *server

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    logging: *logging
    ports: ["127.0.0.1:${MILLPOND_PROMETHEUS_PORT:-9090}:9090"]
    volumes: [./deploy/prometheus:/etc/prometheus:ro, prometheus:/prometheus]
    healthcheck:
      test: [CMD, promtool, query, instant, "http://127.0.0.1:9090", "1"]
      interval: 10s
      start_period: 1m

  grafana:
    image: grafana/grafana:12.1.0
    profiles: [grafana]
    restart: unless-stopped
    logging: *logging
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # as a viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/millpond.json
    ports: ["127.0.0.1:${MILLPOND_GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./deploy/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:3000/api/health"]
      interval: 10s
      start_period: 1m

secrets:
  token: { file: "${MILLPOND_TOKEN_FILE:-/dev/null}" }
  tls-ca: { file: "${MILLPOND_TLS_CA:-/dev/null}" }
  tls-cert: { file: "${MILLPOND_TLS_CERT:-/dev/null}" }
  tls-key: { file: "${MILLPOND_TLS_KEY:-/dev/null}" }

volumes:
  runs:
  sockets:
  prometheus:
  grafana:
