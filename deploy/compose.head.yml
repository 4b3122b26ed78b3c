# The machine that others join: it publishes the replay server, behind a token.
#
#   docker compose -f docker-compose.yml -f deploy/compose.head.yml up
services:
  replay-server:
    environment:
      MILLPOND_TOKEN: ${MILLPOND_TOKEN:?other machines can reach this server, so it needs a token}
    ports: !override ["${MILLPOND_BIND:-0.0.0.0}:${MILLPOND_PORT:-7420}:7420"]
