# BASE needs Python 3.11 or later, with venv.
ARG BASE=python:3.11.13-slim-bookworm

FROM ${BASE} AS build
# For a mirror of the package index. uv does the installing, since pip cannot leave a package out.
ARG UV_DEFAULT_INDEX
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 UV_NO_CACHE=1 UV_PYTHON=/opt/maskd \
    SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt
WORKDIR /src
COPY constraints.txt daemon-only.txt ./
RUN python3 -m venv /opt/uv && /opt/uv/bin/pip install --quiet --constraint constraints.txt uv
COPY pyproject.toml README.md LICENSE ./
COPY client/maskd_client client/maskd_client
COPY maskd maskd
# The root is read-only at run time, so the bytecode is written now.
RUN python3 -m venv --without-pip /opt/maskd \
    && /opt/uv/bin/uv pip install --quiet --constraint constraints.txt --excludes daemon-only.txt . \
    && cd /opt/maskd/lib/python3*/site-packages \
    && find numpy jsonschema referencing -name tests -prune -exec rm -r {} + \
    && rm -rf numpy/f2py numpy/distutils numpy/_core/include tvm_ffi/3rdparty tvm_ffi/src \
    && find . -name '*.pyi' -delete \
    && python3 -m compileall -q .

FROM build AS build-cuda
ARG CUPY=cupy-cuda13x==14.2.0
RUN /opt/uv/bin/uv pip install --quiet --compile-bytecode --constraint constraints.txt "${CUPY}"

FROM ${BASE} AS runtime
RUN install -d -o 10001 -g 10001 /run/maskd
# On a read-only root, only /run/maskd and /dev/shm can be written.
ENV PATH=/opt/maskd/bin:$PATH \
    HOME=/dev/shm \
    TMPDIR=/dev/shm \
    USER=maskd \
    MASKD_LISTEN=unix:/run/maskd/maskd.sock \
    MASKD_TABLE_DIR=/run/maskd \
    MASKD_LOG_JSON=true
USER 10001:10001
VOLUME /run/maskd
HEALTHCHECK --interval=15s --timeout=5s --start-period=60s CMD ["maskd", "health"]
ENTRYPOINT ["maskd"]
CMD ["serve"]

# For `maskd serve --cuda`. The driver comes from the host.
FROM runtime AS cuda
COPY --from=build-cuda /opt/maskd /opt/maskd

# Last, so that it is what a plain build makes.
FROM runtime AS daemon
COPY --from=build /opt/maskd /opt/maskd
