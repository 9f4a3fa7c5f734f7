# Prefect, PostgreSQL, an S3 server and a worker; with `--profile gpu`, SGLang on eight GPUs. See docs/guides/operating.md.
name: draftmill

x-draftmill: &draftmill
  image: draftmill-worker
  build: {context: .., dockerfile: docker/Dockerfile, target: worker}
  init: true

x-client: &client
  PREFECT_API_URL: http://prefect:4200/api
  PREFECT_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?set it in docker/.env}
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?set it in docker/.env}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?set it in docker/.env}
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  DRAFTMILL_STORE: s3://draftmill/store
  DRAFTMILL_RECIPE: ${DRAFTMILL_RECIPE:-demo}
  DRAFTMILL_GPU_HOST: ${DRAFTMILL_GPU_HOST:-compose}
  SGLANG_API_KEY: ${SGLANG_API_KEY:?set it in docker/.env}
  HF_TOKEN: ${HF_TOKEN:-}

x-worker: &worker
  <<: *draftmill
  environment: *client
  volumes: [cache:/home/draftmill/.cache, spool:/spool]
  depends_on:
    deploy: {condition: service_completed_successfully}
  restart: unless-stopped

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in docker/.env}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck: {test: [CMD, pg_isready, -h, 127.0.0.1, -U, prefect], interval: 3s, retries: 40}
    restart: unless-stopped

  prefect:
    <<: *draftmill
    command: [prefect, server, start, --host, 0.0.0.0]
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect:${POSTGRES_PASSWORD:?set it in docker/.env}@postgres/prefect
      PREFECT_SERVER_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?set it in docker/.env}
      PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS: http://127.0.0.1:4200
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /home/draftmill/.prefect/ui
      # In memory, a restart would forget who holds a GPU slot, and never free it.
      PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE: prefect.server.concurrency.lease_storage.filesystem
    ports: [127.0.0.1:4200:4200]
    volumes: [prefect:/home/draftmill/.prefect]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 3s
      retries: 100
    restart: unless-stopped

  s3:
    image: chrislusf/seaweedfs:4.18
    # Only S3 asks for a key, so the other parts listen within the container alone.
    command: [server, -dir=/data, -ip=127.0.0.1, -ip.bind=127.0.0.1, -master.telemetry=false, -volume.max=0, -s3, -s3.ip.bind=0.0.0.0, -s3.port.iceberg=0]
    environment:
      AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?set it in docker/.env}
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?set it in docker/.env}
    ports: [127.0.0.1:8333:8333]
    volumes: [s3:/data]
    healthcheck: {test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"], interval: 3s, retries: 40}
    restart: unless-stopped

  deploy:
    <<: *draftmill
    command:
      - bash
      - -c
      - python -c "import s3fs; s3fs.S3FileSystem().makedirs('draftmill', exist_ok=True)" && /opt/draftmill/deployments/deploy.sh
    environment: *client
    depends_on:
      prefect: {condition: service_healthy}
      s3: {condition: service_healthy}

  worker: *worker

  dataset-worker:
    <<: *worker
    command: [prefect, worker, start, --pool, draftmill-datasets, --type, process, --limit, "1"]

  sglang:
    profiles: [gpu]
    image: draftmill-sglang
    build: {context: .., dockerfile: docker/Dockerfile, target: sglang}
    # As the worker's user, since the worker deletes what this writes to the spool.
    user: "1000:1000"
    command:
      - --model-path=${SGLANG_MODEL:-moonshotai/Kimi-K2.5}
      - --trust-remote-code
      - --tp-size=8
      - --host=0.0.0.0
      - --port=30000
      - --api-key=${SGLANG_API_KEY:?set it in docker/.env}
      - --enable-return-aux-hidden-states
      - --speculative-algorithm=EAGLE3
      - --return-aux-hidden-state-layer-ids
      - "3"
      - "31"
      - "59"
    environment: {HOME: /home/draftmill/.cache/sglang, USER: draftmill, HF_HOME: /home/draftmill/.cache/huggingface, HF_TOKEN: "${HF_TOKEN:-}"}
    ipc: host
    ports: [127.0.0.1:30000:30000]
    volumes: [cache:/home/draftmill/.cache, spool:/spool]
    depends_on: [worker]    # Its image gives the volumes their owner.
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 8, capabilities: [gpu]}]

volumes: {postgres: {}, prefect: {}, s3: {}, cache: {}, spool: {}}
