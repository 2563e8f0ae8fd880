# Single-host deployment: Hoplite with its own Prefect and Ray, MLflow on PostgreSQL, and SeaweedFS. See docs/deploy.md.
name: hoplite

x-image: &image
  image: hoplite
  pull_policy: never
x-service: &service
  restart: unless-stopped
  logging: { driver: local }  # this driver rotates the logs
x-s3: &s3
  AWS_ACCESS_KEY_ID: hoplite
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?run ./make-secrets}
  AWS_DEFAULT_REGION: us-east-1
  AWS_ENDPOINT_URL: http://seaweedfs:8333

services:
  hoplite:
    <<: [*image, *service]
    build: { context: ../.., dockerfile: infra/Dockerfile }
    command: [sh, -c, "cp --no-clobber /hoplite.toml /workspace/; exec hoplite up"]
    init: true
    shm_size: 4gb  # Ray's object store
    environment:
      <<: *s3
      HOPLITE_PASSWORD: ${HOPLITE_PASSWORD:?run ./make-secrets}
      HOPLITE_ALERT_URLS: ${HOPLITE_ALERT_URLS:-}
      MLFLOW_TRACKING_USERNAME: hoplite
      MLFLOW_TRACKING_PASSWORD: ${MLFLOW_PASSWORD:?run ./make-secrets}
    ports: ["${BIND:-127.0.0.1}:4200:4200", "${BIND:-127.0.0.1}:9464:9464"]
    volumes:
      - workspace:/workspace
      - ./hoplite.toml:/hoplite.toml:ro
      - ${IMAGES:?set IMAGES in .env to the directory with your datasets}:/images:ro
    depends_on:
      mlflow: { condition: service_healthy }
    # For NVIDIA GPUs, add:  gpus: all

  mlflow:
    <<: [*image, *service]
    command:
      - mlflow
      - server
      - --host=0.0.0.0
      - --workers=1
      - --app-name=basic-auth
      - --artifacts-destination=s3://registry
    environment:
      <<: *s3
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg://mlflow@postgres/mlflow
      PGPASSWORD: ${POSTGRES_PASSWORD:?run ./make-secrets}
      MLFLOW_AUTH_ADMIN_USERNAME: hoplite
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_PASSWORD:?run ./make-secrets}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_SECRET:?run ./make-secrets}
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,localhost:*,127.0.0.1:*,${SERVER_NAME:-localhost}:*
      MLFLOW_SERVER_CORS_ALLOWED_ORIGINS: http://${SERVER_NAME:-localhost}:5000
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: ["${BIND:-127.0.0.1}:5000:5000"]
    volumes: [mlflow-users:/workspace]
    healthcheck:
      test: [CMD, wget, --quiet, --output-document=-, "http://127.0.0.1:5000/health"]
      start_period: 2m
    depends_on:
      postgres: { condition: service_healthy }
      buckets: { condition: service_completed_successfully }

  postgres:
    <<: *service
    image: postgres:17
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run ./make-secrets}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=mlflow]
      interval: 5s

  seaweedfs:
    <<: *service
    image: chrislusf/seaweedfs:4.18
    command:
      - server
      - -dir=/data
      # The filer serves every object without authentication, so only the S3 gateway listens outside the container.
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.config=/etc/s3.json
      - -s3.port.iceberg=0
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=1000
    configs: [{ source: s3, target: /etc/s3.json }]
    ports: ["${BIND:-127.0.0.1}:8333:8333"]
    volumes: [seaweedfs:/data]

  buckets:
    <<: *image
    restart: on-failure  # retry until SeaweedFS is ready
    command:
      - python
      - -c
      - |
        import boto3
        s3 = boto3.client("s3")
        for name in {"packages", "data", "registry"} - {bucket["Name"] for bucket in s3.list_buckets()["Buckets"]}:
            s3.create_bucket(Bucket=name)
    environment: *s3
    depends_on: [seaweedfs]

configs:
  s3:
    # Anonymous reads of packages are safe: they are signed, and only a licence decrypts them.
    content: |
      {"identities": [
        {"name": "hoplite", "actions": ["Admin", "Read", "Write", "List"],
         "credentials": [{"accessKey": "hoplite", "secretKey": "${S3_SECRET:?run ./make-secrets}"}]},
        {"name": "anonymous", "actions": ["Read:packages"]}
      ]}

volumes:
  workspace:
  mlflow-users:
  postgres:
  seaweedfs:
