# BASE needs Python 3.11 or later, with venv.
ARG BASE=python:3.11.13-slim-bookworm

FROM ${BASE} AS build
# pip's arguments for a torch without CUDA libraries.
ARG TORCH_FROM="--index-url https://download.pytorch.org/whl/cpu"
RUN python3 -m venv /opt/maskd
ENV PATH=/opt/maskd/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
COPY constraints.txt .
RUN pip install --quiet --no-deps --constraint constraints.txt ${TORCH_FROM} torch
COPY pyproject.toml README.md LICENSE ./
COPY client/maskd_client client/maskd_client
COPY maskd maskd
# xgrammar asks for Triton, which the daemon never uses. Nor does it use torch's headers and tests.
RUN pip install --quiet --constraint constraints.txt . \
    && pip uninstall --quiet --yes triton \
    && cd /opt/maskd/lib/python3*/site-packages/torch \
    && rm -rf include test \
    && find bin -type f ! -name torch_shm_manager -delete

FROM ${BASE} AS daemon
COPY --from=build /opt/maskd /opt/maskd
RUN install -d -o 10001 -g 10001 /run/maskd
# On a read-only root, only /run/maskd and /dev/shm can be written.
ENV PATH=/opt/maskd/bin:$PATH \
    HOME=/dev/shm \
    TMPDIR=/dev/shm \
    USER=maskd \
    TVM_FFI_DISABLE_TORCH_C_DLPACK=1 \
    MASKD_LISTEN=unix:/run/maskd/maskd.sock \
    MASKD_TABLE_DIR=/run/maskd \
    MASKD_LOG_JSON=true
USER 10001:10001
VOLUME /run/maskd
HEALTHCHECK --interval=15s --timeout=5s --start-period=60s CMD ["maskd", "health"]
ENTRYPOINT ["maskd"]
CMD ["serve"]

# For `maskd serve --cuda`. The driver comes from the host.
FROM daemon AS cuda
ARG CUPY=cupy-cuda13x==14.2.0
USER 0
RUN TMPDIR=/tmp pip install --quiet --no-cache-dir --disable-pip-version-check "${CUPY}"
USER 10001:10001

# Last, so that it is what a plain build makes.
FROM daemon
