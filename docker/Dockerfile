# One image for every service. From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t groupmesh:cpu .
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS base
# The built-in engine and Triton compile their kernels when they run.
RUN apt-get update -qq \
 && apt-get install -y -qq --no-install-recommends \
      bubblewrap ca-certificates gcc libc6-dev python3 python3-venv \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --create-home groupmesh \
 && install -d -o groupmesh -g groupmesh /storage /models /tokens \
 && python3 -m venv /opt/groupmesh
ENV PATH=/opt/groupmesh/bin:$PATH PIP_NO_CACHE_DIR=1 HF_HOME=/models GROUPMESH_LOG_FORMAT=json
COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY src /source/src
COPY services /source/services
COPY trainer /source/trainer
ENTRYPOINT ["groupmesh"]

FROM base AS cpu
# Where torch's CPU build is. PyPI's brings several gigabytes of CUDA.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --quiet --constraint /source/constraints.txt --index-url "$TORCH_INDEX" torch \
 && pip install --quiet --constraint /source/constraints.txt '/source[mcp,s3,vision]'
USER 10001

FROM base AS gpu
# Triton and torch.compile need these. Without nvcc, vLLM is given kernels that need none.
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends g++ python3-dev \
 && rm -rf /var/lib/apt/lists/*
# vLLM has its own bounds on these.
RUN sed -i '/^llguidance==/d;/^torch==/d;/^transformers==/d;/^triton==/d' /source/constraints.txt \
 && pip install --quiet --constraint /source/constraints.txt '/source[mcp,s3,vision,vllm]'
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
