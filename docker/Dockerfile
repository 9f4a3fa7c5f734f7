# Build from the repository's root:
#   docker build -f docker/Dockerfile --target worker -t draftmill-worker .
#   docker build -f docker/Dockerfile --target sglang -t draftmill-sglang .
ARG SGLANG_IMAGE=lmsysorg/sglang:v1.0.1

FROM python:3.11-slim AS wheel
COPY pyproject.toml README.md /source/
COPY src /source/src
COPY flows /source/flows
COPY tasks /source/tasks
COPY recipes /source/recipes
RUN pip wheel --no-deps --wheel-dir /wheels /source

# SGLang with the capture plugin. --no-deps leaves its torch alone.
FROM ${SGLANG_IMAGE} AS sglang
COPY --from=wheel /wheels /wheels
RUN python3 -m pip install --no-cache-dir --no-deps /wheels/*.whl
ENV DRAFTMILL_SPOOL=/spool
ENTRYPOINT ["python3", "-m", "sglang.launch_server"]

# The worker. It also runs Prefect's server, so that the two have one version.
FROM python:3.11-slim AS worker
# Triton compiles the trainer's kernels with it.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
COPY constraints.txt /opt/draftmill/
COPY --from=wheel /wheels /wheels
RUN pip install --no-cache-dir --constraint /opt/draftmill/constraints.txt /wheels/*.whl
COPY deployments /opt/draftmill/deployments
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home --uid 1000 draftmill \
    && install -d -o draftmill -g draftmill /spool /home/draftmill/.cache /home/draftmill/.prefect
USER 1000:1000
WORKDIR /home/draftmill
ENV DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1 PREFECT_SERVER_ANALYTICS_ENABLED=false
CMD ["prefect", "worker", "start", "--pool", "draftmill", "--type", "process"]
