# A GPU for the replay server, the learner and the actors. It needs the NVIDIA Container Toolkit.
#
#   docker compose -f docker-compose.yml -f deploy/compose.gpu.yml up --scale actor=4
#
# It trains pong, whose CNN uses the card. The presets with small networks stay on the CPU.
# The containers pass the card's memory as file descriptors, over the sockets in their common volume.
x-gpu: &gpu
  image: &image ${MILLPOND_IMAGE:-millpond:cuda}
  deploy: &card
    resources:
      reservations:
        devices:
          - { driver: nvidia, count: all, capabilities: [gpu] }
  environment:
    MILLPOND_CONFIG: ${MILLPOND_CONFIG:-pong}
    MILLPOND_OUT: /runs/${MILLPOND_RUN:-${MILLPOND_CONFIG:-pong}}

services:
  replay-server:
    <<: *gpu
    build:
      args:
        # PyPI's torch has CUDA 13: it needs driver 580 or later, and a card of sm_75 or later.
        # For older ones, set MILLPOND_TORCH_INDEX=https://download.pytorch.org/whl/cu126.
        TORCH_INDEX: ${MILLPOND_TORCH_INDEX:-https://pypi.org/simple}
        PACKAGES: envpool ${MILLPOND_PACKAGES:-}
  learner: *gpu
  actor:
    image: *image
    deploy: *card # for a tensor simulator, or actor.device = "cuda"
