# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build
# The host needs an NVIDIA driver and the NVIDIA Container Toolkit.
services:
  warptape: &gpu
    image: warptape-gpu # its own name, so that an image built for the CPU is not reused
    pull_policy: build
    build:
      args:
        EXTRAS: ${CUDA:-cuda13}
    environment:
      WARPTAPE_DEVICE: ${WARPTAPE_DEVICE:-gpu}
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
  worker: *gpu
