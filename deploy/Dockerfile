# From the project's root:
#
#   docker build -f deploy/Dockerfile --target cuda -t sfi:0.1.0-cuda .
#   docker build -f deploy/Dockerfile --target cpu -t sfi:0.1.0-cpu .
#
# Any image of Debian 12 will do as the base.
ARG BASE_IMAGE=debian:12-slim

FROM ${BASE_IMAGE} AS source
WORKDIR /src
COPY . .
# A small target, for the compiler and the libraries that the script installs first. Both builds share them.
RUN --mount=type=cache,target=/root/.cache/ccache SFI_CUDA=off scripts/build sfi_proto

FROM source AS build-cpu
RUN --mount=type=cache,target=/root/.cache/ccache \
    SFI_CUDA=off scripts/build && cmake --install build --prefix /opt/sfi

FROM source AS build-cuda
ARG SFI_CUDA_ARCHITECTURES
# cuBLAS and NCCL are all that the worker needs of the toolkit. The driver is the node's.
RUN --mount=type=cache,target=/root/.cache/ccache \
    SFI_CUDA=pinned scripts/build && cmake --install build --prefix /opt/sfi \
    && cp /root/.cache/sfi/cuda-*/lib/libcublas*.so.* /root/.cache/sfi/cuda-*/lib/libnccl.so.* /opt/sfi/lib/

FROM ${BASE_IMAGE} AS runtime
# The chart's test runs curl.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 sfi \
    && useradd --uid 10001 --gid sfi --home-dir /cache --no-log-init sfi \
    && install -d -o sfi -g sfi /cache
ENV PATH=/opt/sfi/bin:$PATH HF_HOME=/cache/huggingface
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 8000 50051
ENTRYPOINT ["sfi", "serve", "--host", "0.0.0.0"]

FROM runtime AS cpu
COPY --from=build-cpu /opt/sfi /opt/sfi

FROM runtime AS cuda
COPY --from=build-cuda /opt/sfi /opt/sfi
# NVIDIA's container runtime mounts the driver for these capabilities. GKE puts it in that folder instead.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
