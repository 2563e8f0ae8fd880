# The consumer's inference server. Build from the checkout:
#   docker build --file infra/serve/Dockerfile --tag hoplite-serve .
FROM python:3.14-slim-trixie

# Copy explicit paths: a builder that ignores Dockerfile.dockerignore would otherwise copy a workspace's keys.
COPY README.md dvc.yaml pyproject.toml requirements.txt /source/
COPY data /source/data
COPY flows /source/flows
COPY hoplite /source/hoplite
COPY hoplite_core /source/hoplite_core
COPY tasks /source/tasks
RUN pip install --no-cache-dir --constraint /source/requirements.txt "/source[s3]"

# HOPLITE_HOME stores the private key, the subscription and the encrypted packages.
ENV HOPLITE_HOME=/var/lib/hoplite
RUN useradd --uid 1000 hoplite && install --directory --owner hoplite --mode 700 /var/lib/hoplite
VOLUME /var/lib/hoplite
USER 1000
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/v2/health/ready')"]
ENTRYPOINT ["hoplite"]
# The server refuses to start without HOPLITE_TOKEN.
CMD ["serve", "--host", "0.0.0.0"]
