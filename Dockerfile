FROM python:3.11-slim-bookworm AS base
# Numba's cache is keyed on the CPU, so compile for the target named by CPU instead of the build host.
ARG CPU=generic
ENV PATH=/opt/rulewood/bin:$PATH \
    NUMBA_CPU_NAME=$CPU \
    NUMBA_CPU_FEATURES=""

FROM base AS build
WORKDIR /source
COPY . .
# The default Polars runtime needs AVX2. Polars prefers the compatibility runtime if it is installed.
RUN case "$CPU" in generic | x86-64 | x86-64-v2) polars="polars[rtcompat]" ;; *) polars=polars ;; esac \
    && python -m venv /opt/rulewood \
    && pip install --no-cache-dir --constraint constraints.txt ".[postgres,mysql]" "$polars"
RUN NUMBA_CACHE_DIR=/opt/rulewood/kernels rulewood warm \
    && chmod -R a+rX /opt/rulewood/kernels

FROM base
RUN useradd --uid 10001 --home-dir /var/lib/rulewood --shell /usr/sbin/nologin rulewood \
    && install -d -o rulewood -g rulewood -m 700 /var/lib/rulewood
COPY --from=build /opt/rulewood /opt/rulewood
COPY deploy/entrypoint.sh /usr/local/bin/entrypoint.sh
ENV RULEWOOD_KERNELS=/opt/rulewood/kernels \
    NUMBA_CACHE_DIR=/tmp/kernels \
    RULEWOOD_JOURNAL=/var/lib/rulewood/journal
USER 10001:10001
WORKDIR /var/lib/rulewood
VOLUME /var/lib/rulewood
EXPOSE 50051 8080
ENTRYPOINT ["entrypoint.sh"]
CMD ["--help"]
