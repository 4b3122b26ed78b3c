# The learner as MILLPOND_RANKS processes in one container, with a GPU each if it has any.
#
#   docker compose -f docker-compose.yml -f deploy/compose.ranks.yml up
services:
  learner:
    entrypoint: torchrun --standalone --nproc-per-node=${MILLPOND_RANKS:-2} --no-python millpond
    shm_size: 1gb # NCCL needs more than a container's 64 MB
