# `docker compose up` serves COLDRANK_BUNDLE on a GPU, or without it a demo model. See docs/docker.md.
name: coldrank

x-confined: &confined
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-server: &server
  <<: *confined
  build: {context: ., dockerfile: docker/Dockerfile, target: cuda}
  env_file: &settings [{path: .env, required: false}]  # any COLDRANK_* setting
  restart: unless-stopped  # also after a reboot, which on-failure does not cover
  stop_grace_period: 30s  # the server takes up to 21 s to drain
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

x-environment: &environment
  # Outside the container, these two say where the port is published.
  COLDRANK_HOST: 0.0.0.0
  COLDRANK_PORT: 8000
  COLDRANK_TOKEN:
  COLDRANK_WORKERS:

services:
  demo:
    <<: *confined
    build: {context: ., dockerfile: docker/Dockerfile, target: train}
    entrypoint: [python, /opt/coldrank/demo_bundle.py, /bundle, /trained]
    environment:
      MOUNTED: ${COLDRANK_BUNDLE:-}
    network_mode: none
    volumes: ["demo-bundle:/bundle", "demo-run:/trained"]

  server:
    <<: *server
    depends_on:
      demo: {condition: service_completed_successfully}
    environment:
      <<: *environment
      COLDRANK_BUNDLE: /bundle
    ports: ["${COLDRANK_HOST:-127.0.0.1}:${COLDRANK_PORT:-8000}:8000"]
    volumes: ["${COLDRANK_BUNDLE:-demo-bundle}:/bundle:ro", "state:/state"]

  locust:
    <<: *confined
    profiles: [locust]
    build: {context: ., dockerfile: docker/Dockerfile, target: load}
    command: [--host, "http://server:8000"]
    environment:
      COLDRANK_CANDIDATES:
    depends_on:
      server: {condition: service_healthy}
    ports: ["127.0.0.1:8089:8089"]
    volumes: ["${COLDRANK_BUNDLE:-demo-bundle}:/bundle:ro"]

  learner:
    <<: *confined
    profiles: [learner]
    build: {context: ., dockerfile: docker/Dockerfile, target: train}
    command: [learn, /trained, --state, /state, -o, /models]
    env_file: *settings
    depends_on:
      demo: {condition: service_completed_successfully}
    restart: unless-stopped
    volumes: ["${COLDRANK_RUN:-demo-run}:/trained:ro", "state:/state", "models:/models"]

  live:  # the server that takes feedback and follows the learner's versions
    <<: *server
    profiles: [learner]
    depends_on:
      learner: {condition: service_started}
    environment:
      <<: *environment
      COLDRANK_BUNDLE: /models
      COLDRANK_STATE: /state
    ports: ["${COLDRANK_HOST:-127.0.0.1}:${COLDRANK_LIVE_PORT:-8001}:8000"]
    volumes: ["state:/state", "models:/models"]

  redis:  # it syncs every write and evicts nothing; only the other services can reach it
    <<: *confined
    profiles: [redis]
    image: redis:7.2
    user: redis
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction, --save, ""]
    healthcheck:  # while it loads its file, it answers with an error
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 2s
      start_period: 5m
    restart: unless-stopped
    volumes: ["redis:/data"]

  replica:  # servers that share their live state through it
    <<: *server
    profiles: [redis]
    scale: ${COLDRANK_REPLICAS:-2}
    depends_on:
      demo: {condition: service_completed_successfully}
      redis: {condition: service_healthy}
    environment:
      <<: *environment
      COLDRANK_BUNDLE: /bundle
      COLDRANK_STATE: redis://redis
    ports: ["${COLDRANK_HOST:-127.0.0.1}:${COLDRANK_REPLICA_PORTS:-8010-8019}:8000"]
    volumes: ["${COLDRANK_BUNDLE:-demo-bundle}:/bundle:ro"]

volumes:
  demo-bundle:
  demo-run:
  models:
  redis:
  state:
