# A mesh with one team, `default`. In this folder:
#   export ADMIN_TOKEN=$(openssl rand -hex 24) REDIS_PASSWORD=$(openssl rand -hex 24)
#   docker compose up --build --detach
#   GROUPMESH_TOKEN=$ADMIN_TOKEN groupmesh teams token member --team default --address 127.0.0.1:7470
# Traces are at http://127.0.0.1:16686.
name: groupmesh

x-service: &service
  image: groupmesh:cpu
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  volumes: [storage:/storage, models:/models]
x-shared: &shared
  GROUPMESH_TOKEN: ${ADMIN_TOKEN:?}
  OTEL_EXPORTER_OTLP_ENDPOINT: http://collector:4317
x-worker: &worker
  <<: *service
  depends_on:
    enrol: {condition: service_completed_successfully}
  environment:
    GROUPMESH_TOKEN_FILE: /tokens/worker
    OTEL_EXPORTER_OTLP_ENDPOINT: http://collector:4317
  volumes:
    - {type: volume, source: storage, target: /storage/teams/default, volume: {subpath: teams/default}}
    - models:/models
    - tokens:/tokens:ro

services:
  redis:
    image: redis:7
    command: [--appendonly, "yes", --appendfsync, always, --save, "", --maxmemory-policy, noeviction, --requirepass, "${REDIS_PASSWORD:?}"]
    restart: unless-stopped
    networks: [queues]
    volumes: [redis:/data]
  coordinator:
    <<: *service
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
    command: [serve, coordinator, --listen=0.0.0.0:7470, --storage=/storage, "--models=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    depends_on: [redis]
    environment:
      <<: *shared
      GROUPMESH_REDIS_URL: redis://:${REDIS_PASSWORD:?}@redis:6379
    networks: [default, queues]
    ports: ["127.0.0.1:7470:7470"]
  gateway:
    <<: *service
    command: [serve, gateway, --listen=0.0.0.0:7471, --http=0.0.0.0:8080, --base-url=http://gateway:8080/v1, --coordinator=coordinator:7470, --engines-dns=engine:7472]
    environment: *shared
    ports: ["127.0.0.1:7471:7471", "127.0.0.1:8080:8080"]
  engine:
    <<: *service
    command: [serve, engine, --listen=0.0.0.0:7472, --storage=/storage, "model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    environment: *shared
  enrol:
    <<: *service
    restart: on-failure
    depends_on: [coordinator]
    entrypoint: [sh, -ec]
    command:
      - test -s /tokens/worker || { groupmesh teams set default; groupmesh teams token worker --team default > /tokens/worker; }
    environment:
      <<: *shared
      GROUPMESH_ADDRESS: coordinator:7470
    volumes: [tokens:/tokens]
  agent-loop:
    <<: *worker
    command: [serve, agent-loop, --listen=0.0.0.0:7473, --team=default, --coordinator=coordinator:7470, --gateway=gateway:7471]
  reward:
    <<: *worker
    command: [serve, reward, --listen=0.0.0.0:7474, --team=default, --coordinator=coordinator:7470, --gateway=gateway:7471]
  trainer:
    <<: *worker
    command: [serve, trainer, --team=default, --coordinator=coordinator:7470, --gateway=gateway:7471, --agent-loop=agent-loop:7473, --reward=reward:7474]
    stop_grace_period: 40s
  collector:
    image: otel/opentelemetry-collector:0.120.0
    volumes: ["./collector.yaml:/etc/otelcol/config.yaml:ro"]
  jaeger:
    image: jaegertracing/all-in-one:1.66.0
    ports: ["127.0.0.1:16686:16686"]

networks: {default: {}, queues: {internal: true}}
volumes: {redis: {}, storage: {}, models: {}, tokens: {}}
