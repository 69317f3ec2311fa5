# Two shards with TLS and tokens, two workers that train examples/digits on them, and a follower that
# serves the weights:
#
#   docker compose -f deploy/compose.yaml up --build
name: paramd

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-shard: &shard
  <<: *confined
  build: {context: .., target: cpu}
  restart: unless-stopped
  # Above the 120 s that a shard allows for its last checkpoint.
  stop_grace_period: 150s
  mem_limit: 2g
  depends_on:
    credentials: {condition: service_completed_successfully}

x-shard-environment: &shard-environment
  PARAMD_CREDENTIALS: /credentials
  PARAMD_PEERS: shard-0:7070,shard-1:7070

x-worker: &worker
  <<: *confined
  build: {context: .., target: worker}
  command: [python, /opt/paramd/examples/digits/train.py]
  restart: on-failure:3
  tmpfs: [/tmp]
  volumes: ["worker-credentials:/credentials:ro"]
  depends_on:
    shard-0: {condition: service_healthy}
    shard-1: {condition: service_healthy}

x-worker-environment: &worker-environment
  PARAMD_ADDRESS: shard-0:7070
  PARAMD_CREDENTIALS: /credentials
  # Seconds, from your environment. Without it a worker waits 15 minutes for an absent shard.
  PARAMD_TIMEOUT:
  WORLD_SIZE: "2"
  OMP_NUM_THREADS: "1"

services:
  # Writes a CA, a certificate and tokens at the first start, and keeps them at every later one.
  credentials:
    <<: *confined
    build: {context: .., target: cpu}
    command: [credentials, /credentials, "--hosts=shard-0,shard-1,follower"]
    healthcheck: {disable: true}
    network_mode: none
    volumes: ["credentials:/credentials", "worker-credentials:/credentials/worker"]
  shard-0:
    <<: *shard
    environment: {<<: *shard-environment, PARAMD_SHARD: "0"}
    volumes: ["shard-0:/data", "credentials:/credentials:ro"]
    ports: ["127.0.0.1:7070:7070", "127.0.0.1:7071:7071"]
  shard-1:
    <<: *shard
    environment: {<<: *shard-environment, PARAMD_SHARD: "1"}
    volumes: ["shard-1:/data", "credentials:/credentials:ro"]
    ports: ["127.0.0.1:7072:7070"]
  follower:
    <<: *shard
    environment: {PARAMD_CREDENTIALS: /credentials, PARAMD_FOLLOW: "shard-0:7070"}
    volumes: ["follower:/data", "credentials:/credentials:ro"]
    ports: ["127.0.0.1:7073:7070"]
  worker-0:
    <<: *worker
    environment: {<<: *worker-environment, RANK: "0"}
  worker-1:
    <<: *worker
    environment: {<<: *worker-environment, RANK: "1"}

volumes:
  credentials:
  worker-credentials:
  follower:
  shard-0:
  shard-1:
