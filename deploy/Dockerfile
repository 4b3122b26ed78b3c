# One image for the replay server, the learner and the actors. Build it from the project's root.
# The full image of Python has g++ and Python's headers, which torch needs to compile a step.
FROM python:3.11

# PyPI's torch, the one with CUDA, is several gigabytes larger: compose.gpu.yml asks for it.
# It needs NVIDIA's driver 580 or later, and a card of sm_75 (Turing) or later. For older ones, use
# https://download.pytorch.org/whl/cu126.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /src

# Dependencies have layers of their own, so that a change to the code rebuilds in seconds.
COPY pyproject.toml constraints.txt ./
RUN python -c "import tomllib; \
print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
    > requirements.txt \
 && pip install --extra-index-url "$TORCH_INDEX" -c constraints.txt -r requirements.txt

# What your environment or plugin needs, such as "envpool".
ARG PACKAGES=
RUN if [ -n "$PACKAGES" ]; then pip install -c constraints.txt $PACKAGES; fi

COPY . .
RUN pip install --no-deps . \
 && useradd --uid 1000 --create-home millpond \
 && install -d -o 1000 -g 1000 /runs /sockets

USER 1000
WORKDIR /home/millpond
ENV PYTHONUNBUFFERED=1 NUMBA_CACHE_DIR=/home/millpond/numba \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Compiles the server's kernels now, and not at each start.
RUN python -c "from millpond import *; Server([PathTable('paths')], '127.0.0.1:0').close()"

ENTRYPOINT ["millpond"]
