# A broker on one host. docs/operating.md has the commands.
name: fedmq

services:
  broker:
    image: fedmq
    build:
      context: ..
      dockerfile: deploy/Containerfile
    command: [broker, /data, --listen, "*:7700"]
    restart: unless-stopped
    stop_grace_period: 2m # on SIGTERM the broker saves each job's latest model
    ports: ["7700-7701:7700-7701"]
    volumes: ["data:/data"]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # The broker derives its thread count and stage_budget from these limits.
    cpus: 2
    mem_limit: 2g

volumes:
  data:
