# Two shards, and two workers that train examples/digits on them:
#
#   export PARAMD_TOKEN=$(openssl rand -hex 32)
#   docker compose -f deploy/compose.yaml up --build
name: paramd

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-token: &token
  PARAMD_TOKEN: ${PARAMD_TOKEN:?set it to a secret, such as the output of openssl rand -hex 32}

x-shard: &shard
  <<: *confined
  build: {context: .., target: cpu}
  restart: unless-stopped
  # Above the 120 s that a shard allows for its last checkpoint.
  stop_grace_period: 150s
  mem_limit: 2g

x-shard-environment: &shard-environment
  <<: *token
  PARAMD_PEERS: shard-0:7070,shard-1:7070

x-worker: &worker
  <<: *confined
  build: {context: .., target: worker}
  command: [python, /opt/paramd/examples/digits/train.py]
  restart: on-failure:3
  tmpfs: [/tmp]
  depends_on:
    shard-0: {condition: service_healthy}
    shard-1: {condition: service_healthy}

x-worker-environment: &worker-environment
  <<: *token
  PARAMD_ADDRESS: shard-0:7070
  WORLD_SIZE: "2"
  OMP_NUM_THREADS: "1"

services:
  shard-0:
    <<: *shard
    environment: {<<: *shard-environment, PARAMD_SHARD: "0"}
    volumes: ["shard-0:/data"]
    ports: ["127.0.0.1:7070:7070", "127.0.0.1:7071:7071"]
  shard-1:
    <<: *shard
    environment: {<<: *shard-environment, PARAMD_SHARD: "1"}
    volumes: ["shard-1:/data"]
    ports: ["127.0.0.1:7072:7070"]
  worker-0:
    <<: *worker
    environment: {<<: *worker-environment, RANK: "0"}
  worker-1:
    <<: *worker
    environment: {<<: *worker-environment, RANK: "1"}

volumes:
  shard-0:
  shard-1:
