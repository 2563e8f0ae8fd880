# One image for the provider, Ray's nodes and MLflow, so that their versions match. Build from the checkout:
#   docker build --file infra/Dockerfile --tag hoplite .
FROM python:3.14-slim-trixie

# KubeRay's probes call wget.
RUN apt-get update && apt-get install --yes --no-install-recommends wget && rm -rf /var/lib/apt/lists/*

# Copy explicit paths: a builder that ignores Dockerfile.dockerignore would otherwise copy a workspace's keys.
COPY README.md dvc.yaml pyproject.toml requirements.txt /source/
COPY data /source/data
COPY flows /source/flows
COPY hoplite /source/hoplite
COPY hoplite_core /source/hoplite_core
COPY tasks /source/tasks
RUN pip install --no-cache-dir uv==0.14.0 \
    && uv pip install --system --no-cache --compile-bytecode --constraint /source/requirements.txt \
        "/source[provider]" "ray[default]" "mlflow[auth]" "psycopg[binary]"

# The telemetry opt-outs of hoplite_core/utils/environment.py, for the servers that Hoplite does not start itself.
ENV DO_NOT_TRACK=1 MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI="" ORT_DISABLE_TELEMETRY=1 \
    AWS_EC2_METADATA_DISABLED=true RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL="" RAY_worker_niceness=0 \
    AWS_REQUEST_CHECKSUM_CALCULATION=when_required HOPLITE_WORKSPACE=/workspace
RUN useradd --create-home --uid 1000 hoplite \
    && install --directory --owner hoplite /workspace \
    && echo '{}' > /home/hoplite/ray_bootstrap_config.yaml
USER 1000
WORKDIR /workspace
CMD ["hoplite", "up", "--host", "0.0.0.0"]
