# Several workers that share one GPU through CUDA MPS. Not yet run on a GPU. With the MPS daemon started on the host:
# MPS_UID=$(id -u) docker compose -f compose.yaml -f docker/compose.mps.yaml up
services:
  server:
    ipc: host
    user: ${MPS_UID:?set MPS_UID to the id of the user who runs nvidia-cuda-mps-control}
    environment:
      CUDA_MPS_PIPE_DIRECTORY: /tmp/nvidia-mps
      COLDRANK_WORKERS: ${COLDRANK_WORKERS:-4}
    volumes:
      - type: bind
        source: ${CUDA_MPS_PIPE_DIRECTORY:-/tmp/nvidia-mps}
        target: /tmp/nvidia-mps
        bind: {create_host_path: false}
