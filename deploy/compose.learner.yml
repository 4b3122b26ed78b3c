# A further machine that runs only a learner, for the head at MILLPOND_SERVER.
#
#   docker compose -f docker-compose.yml -f deploy/compose.learner.yml up
name: millpond-learner

services:
  learner:
    environment:
      MILLPOND_SERVER: ${MILLPOND_SERVER:?give the head's address, as HOST:7420}
    depends_on: !reset
  replay-server:
    scale: 0 # it still builds the image
    secrets: !reset
  actor:
    profiles: [on-the-head]
  prometheus:
    profiles: [on-the-head]
