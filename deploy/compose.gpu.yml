# A GPU for the replay server and the learner. It needs the NVIDIA Container Toolkit.
#
#   docker compose -f docker-compose.yml -f deploy/compose.gpu.yml up --scale actor=4
x-gpu: &gpu
  image: &image ${MILLPOND_IMAGE:-millpond:cuda}
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, count: all, capabilities: [gpu] }

services:
  replay-server:
    <<: *gpu
    build:
      args:
        TORCH_INDEX: https://pypi.org/simple
  learner: *gpu
  actor:
    image: *image
