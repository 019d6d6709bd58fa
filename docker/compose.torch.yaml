# Serve with --engine torch: docker compose -f compose.yaml -f docker/compose.torch.yaml up
services:
  server:
    build: {target: torch}
    image: coldrank-server-torch
  live:
    build: {target: torch}
    image: coldrank-live-torch
  replica:
    build: {target: torch}
    image: coldrank-replica-torch
