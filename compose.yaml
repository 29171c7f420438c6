# NATS, a requester and two nodes, one with declared GPUs.
#
#   deploy/make-passwords
#   docker compose up --build --wait
#   docker compose exec requester bidwire run -- echo hello
name: bidwire

x-daemon: &daemon
  build: .
  init: true
  restart: unless-stopped
  depends_on:
    nats:
      condition: service_healthy

# A node may not ask the cluster anything, so this looks for its connection to port 4222 (hex 107E).
x-node-health: &node-health
  test: [CMD, grep, -qs, ":107E 01 ", /proc/net/tcp, /proc/net/tcp6]
  interval: 5s
  start_period: 30s

services:
  nats:
    image: nats:2.12-alpine
    command: [nats-server, --config, /etc/nats/bidwire.conf]
    restart: unless-stopped
    # NATS parses these as configuration, and without the inner quotes it would take 4e2f for a number.
    environment:
      REQUESTER_PASSWORD: '"${REQUESTER_PASSWORD:?run deploy/make-passwords}"'
      ADMIN_PASSWORD: '"${ADMIN_PASSWORD:?run deploy/make-passwords}"'
      CPU_NODE_PASSWORD: '"${CPU_NODE_PASSWORD:?run deploy/make-passwords}"'
      GPU_NODE_PASSWORD: '"${GPU_NODE_PASSWORD:?run deploy/make-passwords}"'
    # There is no TLS here, so keep this on loopback.
    ports: ["127.0.0.1:4222:4222"]
    volumes: ["nats:/data", "./deploy/nats.conf:/etc/nats/bidwire.conf:ro"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz?js-enabled-only=true"]
      interval: 5s
      start_period: 60s

  requester:
    <<: *daemon
    command: [requester]
    environment:
      BIDWIRE_URL: nats://nats:4222
      # Commands in this container act as the same client as `admin` on the host.
      BIDWIRE_NATS_NAME: admin
      BIDWIRE_NATS_USER: requester
      BIDWIRE_NATS_PASSWORD: "${REQUESTER_PASSWORD:?run deploy/make-passwords}"
      BIDWIRE_NATS_STORE_USER: store
      BIDWIRE_NATS_STORE_PASSWORD: "${REQUESTER_PASSWORD:?run deploy/make-passwords}"
    healthcheck:
      test: [CMD, bidwire, nodes]
      interval: 10s
      start_period: 60s

  # A node's state folder goes by its host's name, so that has to outlast the container.
  # A container seldom lets a node confine tasks, so these trust the cluster's one client.
  cpu-node:
    <<: *daemon
    hostname: cpu-node
    command: [node, --reset, --name, cpu-node, --trust, admin, --gpus, none]
    environment:
      BIDWIRE_URL: nats://nats:4222
      BIDWIRE_NATS_USER: cpu-node
      BIDWIRE_NATS_PASSWORD: "${CPU_NODE_PASSWORD:?run deploy/make-passwords}"
    volumes: ["cpu-node:/var/lib/bidwire"]
    healthcheck: *node-health

  gpu-node:
    <<: *daemon
    hostname: gpu-node
    command: [node, --reset, --name, gpu-node, --trust, admin, --gpus, "2xT4:16GiB"]
    environment:
      BIDWIRE_URL: nats://nats:4222
      BIDWIRE_NATS_USER: gpu-node
      BIDWIRE_NATS_PASSWORD: "${GPU_NODE_PASSWORD:?run deploy/make-passwords}"
    volumes: ["gpu-node:/var/lib/bidwire"]
    healthcheck: *node-health

volumes:
  nats:
  cpu-node:
  gpu-node:
