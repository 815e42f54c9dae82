# One image for Beam's workers and for a Flex Template's launcher. See docs/clusters.md.
ARG PYTHON_VERSION=3.14
ARG BEAM_VERSION=2.79.0

FROM apache/beam_python${PYTHON_VERSION}_sdk:${BEAM_VERSION} AS beam
FROM gcr.io/dataflow-templates-base/python314-template-launcher-base AS launcher
FROM python:${PYTHON_VERSION}-slim

ARG BEAM_VERSION
ARG EXTRAS=gcp,aws
ARG CPU_NAME=x86-64-v2
ARG CPU_FEATURES=+crc32

# numba reuses compiled code only for the same processor name and features, so these are fixed.
ENV NUMBA_CPU_NAME=${CPU_NAME} \
    NUMBA_CPU_FEATURES=${CPU_FEATURES} \
    NUMBA_CACHE_DIR=/opt/tfrecast/kernels \
    FLEX_TEMPLATE_PYTHON_PY_FILE=/opt/tfrecast/template.py

COPY --from=beam /opt/apache/beam /opt/apache/beam
COPY --from=launcher /opt/google/dataflow/python_template_launcher /opt/google/dataflow/
COPY pipelines/__main__.py /opt/tfrecast/template.py
COPY . /opt/tfrecast/source

RUN pip install --no-cache-dir "/opt/tfrecast/source[${EXTRAS}]" "apache-beam==${BEAM_VERSION}" \
    && python /opt/tfrecast/source/docker/compile_kernels.py

# A Flex Template starts its launcher by name.
ENTRYPOINT ["/opt/apache/beam/boot"]
