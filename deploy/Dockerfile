# From the top of the repository: docker build -f deploy/Dockerfile -t stream-bandit .
FROM python:3.11-slim AS build
COPY . /source
RUN python -m venv --without-pip /opt/stream-bandit \
    && pip --python /opt/stream-bandit install --no-cache-dir --constraint /source/constraints.txt /source

FROM python:3.11-slim
COPY --from=build /opt/stream-bandit /opt/stream-bandit
RUN useradd --uid 10001 --user-group bandit && install -d -o bandit -g bandit /var/cache/stream-bandit
USER 10001:10001

# Numba keys its cache by processor model. Generic code stays valid on hosts other than the one that built it.
ENV PATH=/opt/stream-bandit/bin:$PATH \
    NUMBA_CACHE_DIR=/var/cache/stream-bandit \
    NUMBA_CPU_NAME=generic \
    OMP_NUM_THREADS=1
RUN ["python", "-c", "import stream_bandit.service.run as w, stream_bandit.settings as s; w.warm_up(s.Settings())"]

ENTRYPOINT ["stream-bandit"]
CMD ["run"]
