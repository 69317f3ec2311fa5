# Two shards with TLS and tokens, two workers that train examples/digits on them, and a follower that
# serves the weights:
#
#   docker compose -f deploy/compose.yaml up --build
#
# Or three nodes that keep two copies of all data, their etcd, and two workers:
#
#   docker compose -f deploy/compose.yaml --profile replicated up --build replicated-worker-0 replicated-worker-1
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

x-node: &node
  <<: *shard
  profiles: [replicated]
  networks: [default, store]
  depends_on:
    credentials: {condition: service_completed_successfully}
    etcd: {condition: service_started}

x-node-environment: &node-environment
  PARAMD_CREDENTIALS: /credentials
  PARAMD_CLUSTER: etcds://etcd:2379
  PARAMD_CLUSTER_CA: /etcd/ca.crt
  PARAMD_CLUSTER_CERT: /etcd/tls.crt
  PARAMD_CLUSTER_KEY: /etcd/tls.key
  PARAMD_NODES: "3"
  PARAMD_REPLICAS: "2"

x-replicated-worker: &replicated-worker
  <<: *worker
  profiles: [replicated]
  depends_on:
    node-0: {condition: service_healthy}
    node-1: {condition: service_healthy}
    node-2: {condition: service_healthy}

x-replicated-worker-environment: &replicated-worker-environment
  <<: *worker-environment
  PARAMD_ADDRESS: node-0:7070,node-1:7070,node-2:7070

services:
  # Writes a CA, a certificate and tokens at the first start, and keeps them at every later one.
  credentials:
    <<: *confined
    build: {context: .., target: cpu}
    command: [credentials, /credentials, "--hosts=shard-0,shard-1,follower,node-0,node-1,node-2"]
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

  # A CA for etcd alone, so that no certificate but this one opens it.
  etcd-credentials:
    <<: *confined
    profiles: [replicated]
    build: {context: .., target: cpu}
    command: [credentials, /credentials, --hosts=etcd]
    healthcheck: {disable: true}
    network_mode: none
    # etcd's volume too, since a new one takes its owner from the image that first mounts it.
    volumes: ["etcd-credentials:/credentials", "etcd:/data"]
  etcd:
    <<: *confined
    profiles: [replicated]
    build: {context: .., target: etcd}
    command:
      - etcd
      - --data-dir=/data/etcd
      - --listen-client-urls=https://0.0.0.0:2379
      - --advertise-client-urls=https://etcd:2379
      - --cert-file=/etcd/tls.crt
      - --key-file=/etcd/tls.key
      - --trusted-ca-file=/etcd/ca.crt
      - --client-cert-auth
      - --auto-compaction-mode=revision
      - --auto-compaction-retention=100
    restart: unless-stopped
    networks: [store]
    volumes: ["etcd:/data", "etcd-credentials:/etcd:ro"]
    depends_on:
      etcd-credentials: {condition: service_completed_successfully}
  node-0:
    <<: *node
    hostname: node-0
    environment: {<<: *node-environment, PARAMD_ADVERTISE: "node-0:7070"}
    volumes: ["node-0:/data", "credentials:/credentials:ro", "etcd-credentials:/etcd:ro"]
    ports: ["127.0.0.1:7080:7070", "127.0.0.1:7081:7071"]
  node-1:
    <<: *node
    hostname: node-1
    environment: {<<: *node-environment, PARAMD_ADVERTISE: "node-1:7070"}
    volumes: ["node-1:/data", "credentials:/credentials:ro", "etcd-credentials:/etcd:ro"]
    ports: ["127.0.0.1:7082:7070", "127.0.0.1:7083:7071"]
  node-2:
    <<: *node
    hostname: node-2
    environment: {<<: *node-environment, PARAMD_ADVERTISE: "node-2:7070"}
    volumes: ["node-2:/data", "credentials:/credentials:ro", "etcd-credentials:/etcd:ro"]
    ports: ["127.0.0.1:7084:7070", "127.0.0.1:7085:7071"]
  replicated-worker-0:
    <<: *replicated-worker
    environment: {<<: *replicated-worker-environment, RANK: "0"}
  replicated-worker-1:
    <<: *replicated-worker
    environment: {<<: *replicated-worker-environment, RANK: "1"}

networks:
  # Only etcd and the nodes are on it.
  store: {internal: true}

volumes:
  credentials:
  worker-credentials:
  etcd:
  etcd-credentials:
  follower:
  node-0:
  node-1:
  node-2:
  shard-0:
  shard-1:
