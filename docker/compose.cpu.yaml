# For a host without a GPU: docker compose -f compose.yaml -f docker/compose.cpu.yaml up
services:
  server:
    build: {target: cpu}
    image: coldrank-server-cpu
    deploy: !reset {}
  live:
    build: {target: cpu}
    image: coldrank-live-cpu
    deploy: !reset {}
  replica:
    build: {target: cpu}
    image: coldrank-replica-cpu
    deploy: !reset {}
