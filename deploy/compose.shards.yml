# Two shards on one machine. For a shard on each of several, see docs/compose.md.
#
#   docker compose -f docker-compose.yml -f deploy/compose.shards.yml up --scale actor=4
x-client: &client
  MILLPOND_SERVER: shard-0:7420,shard-1:7420

x-waits: &waits
  shard-1: { condition: service_healthy }

services:
  replay-server:
    environment:
      <<: *client
      MILLPOND_SHARD: 0/2
    networks:
      default: { aliases: [shard-0] }

  shard-1:
    extends: { file: docker-compose.yml, service: replay-server }
    build: !reset
    environment:
      <<: *client
      MILLPOND_SHARD: 1/2
    networks:
      default: { aliases: [replay-server] } # Prometheus scrapes every address of this name
    ports: !override ["127.0.0.1:${MILLPOND_SECOND_PORT:-7422}:7420"]

  learner:
    environment: *client
    depends_on: *waits

  actor:
    environment: *client
    depends_on: *waits
