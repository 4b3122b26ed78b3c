# A further machine that runs only actors, for the head at MILLPOND_SERVER.
#
#   docker compose -f docker-compose.yml -f deploy/compose.actors.yml up --scale actor=8
name: millpond-actors

services:
  actor:
    environment:
      MILLPOND_SERVER: ${MILLPOND_SERVER:?give the head's address, as HOST:7420}
    depends_on: !reset
  replay-server:
    scale: 0 # it still builds the image
    secrets: !reset
  learner:
    profiles: [on-the-head]
  prometheus:
    profiles: [on-the-head]
