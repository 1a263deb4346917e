# The portal on PostgreSQL and Redis, behind TLS. Agents run on the GPU nodes. See docs/admins/install.md.

x-portal: &portal
  build: .
  restart: unless-stopped
  init: true
  environment:
    DATABASE_URL: postgresql://gpuyard@postgres:5432/gpuyard
    PGPASSFILE: /secrets/pgpass
    REDIS_URL: redis://redis:6379/0
    GPUYARD_PUBLIC_URL: ${GPUYARD_PUBLIC_URL:-https://localhost}
    FORWARDED_ALLOW_IPS: ${FORWARDED_ALLOW_IPS:-127.0.0.1,10.0.0.0/8,172.16.0.0/12,192.168.0.0/16}
    GPUYARD_CA_FILE: /authority/ca.pem
    # Passed on if they are set.
    GPUYARD_EMAIL_FROM:
    GPUYARD_EMAIL_URL:
    GPUYARD_HALF_LIFE_DAYS:
    GPUYARD_KILL_DEADLINE_S:
    GPUYARD_LDAP_BIND_DN:
    GPUYARD_LDAP_BIND_PASSWORD:
    GPUYARD_LDAP_GROUP_BASE:
    GPUYARD_LDAP_GROUP_CLASS:
    GPUYARD_LDAP_URL:
    GPUYARD_LDAP_USER_ATTRIBUTE:
    GPUYARD_LDAP_USER_BASE:
    GPUYARD_LOG_CAP_MIB:
    GPUYARD_MAX_OUTPUTS_MIB:
    GPUYARD_MAX_QUEUED_JOBS:
    GPUYARD_MAX_SNAPSHOT_MIB:
    GPUYARD_MAX_SWEEP_TASKS:
    GPUYARD_MAX_TIME_LIMIT_S:
    GPUYARD_MAX_WARNING_S:
    GPUYARD_MIN_RUN_S:
    GPUYARD_OIDC_CLIENT_ID:
    GPUYARD_OIDC_CLIENT_SECRET:
    GPUYARD_OIDC_GROUPS_CLAIM:
    GPUYARD_OIDC_NAME:
    GPUYARD_OIDC_SCOPES:
    GPUYARD_OIDC_URL:
    GPUYARD_OIDC_USERNAME_CLAIM:
    GPUYARD_RESTART_COST_S:
    GPUYARD_SECRET_KEY:
    GPUYARD_ENCRYPTION_KEY:
    GPUYARD_SHARDS_PER_GPU:
    GPUYARD_SHORT_JOB_S:
    GPUYARD_STOP_GRACE_S:
    GPUYARD_TOOLS_URL:
    GPUYARD_WEBHOOK_HOSTS:
  volumes:
    - data:/data
    - secrets:/secrets:ro
    - authority:/authority:ro
  networks: [back]
  depends_on:
    postgres:
      condition: service_healthy
    redis:
      condition: service_healthy

x-checked: &checked
  interval: 10s
  timeout: 10s
  retries: 6
  # It ends at the first success. Were a long migration to outlast it, `up` would start no proxy.
  start_period: 12h

x-at-work: &at-work
  <<: *checked
  test: find /tmp/alive -mmin -1 | grep -q .

x-node: &node
  build: .
  profiles: [simulated]
  restart: unless-stopped
  init: true
  entrypoint: [gpuyard-agent, run]
  working_dir: /home/gpuyard
  volumes:
    - nodes:/nodes
  networks: [nodes] # from which jobs reach neither PostgreSQL nor Redis
  depends_on:
    join:
      condition: service_completed_successfully
  healthcheck: # it has a connection to the portal
    <<: *checked
    test: grep -q ":$$(printf %04X 8080) 01" /proc/net/tcp

services:
  secrets: # runs once
    build: .
    environment:
      POSTGRES_PASSWORD:
    entrypoint:
      - sh
      - -euc
      - |
        umask 077
        cd /secrets
        password=$${POSTGRES_PASSWORD:-$$(cat postgres 2>/dev/null || true)}
        [ "$$password" ] || password=$$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')
        printf %s "$$password" >draft && mv draft postgres
        printf '*:*:*:gpuyard:%s\n' "$$(sed 's/[\\:]/\\&/g' postgres)" >draft && mv draft pgpass
    volumes:
      - secrets:/secrets
    network_mode: none

  postgres:
    image: postgres:15
    restart: unless-stopped
    shm_size: 256m
    environment:
      POSTGRES_USER: gpuyard
      POSTGRES_PASSWORD_FILE: /secrets/postgres
    volumes:
      - postgres:/var/lib/postgresql/data
      - secrets:/secrets:ro
    networks: [back]
    depends_on:
      secrets:
        condition: service_completed_successfully
    healthcheck:
      test: pg_isready -h 127.0.0.1 -p 5432 -U gpuyard
      interval: 5s
      start_period: 1h # it recovers after a power cut

  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --save, ""] # it holds nothing that must survive
    networks: [back]
    healthcheck:
      test: redis-cli -p 6379 ping | grep -q PONG
      interval: 5s
      start_period: 1h

  web:
    <<: *portal
    command: web --host 0.0.0.0 --port 8000
    ports:
      - 127.0.0.1:8000:8000 # for a proxy of your own
    networks: [back, front]
    healthcheck:
      <<: *checked
      test: python -c 'import urllib.request as r; r.urlopen("http://127.0.0.1:8000/healthz")'

  agents: # a web process for the agents' reports, so that pages never wait for them
    <<: *portal
    command: web --host 0.0.0.0 --port 8001
    networks: [back, front]
    healthcheck:
      <<: *checked
      test: python -c 'import urllib.request as r; r.urlopen("http://127.0.0.1:8001/healthz")'

  worker:
    <<: *portal
    command: worker --queue scheduler --alive-file /tmp/alive
    healthcheck: *at-work

  telemetry: # this and the next are apart, so that they share no interpreter with the tick
    <<: *portal
    command: worker --queue telemetry --alive-file /tmp/alive
    healthcheck: *at-work

  forecast:
    <<: *portal
    command: worker --queue forecast --alive-file /tmp/alive
    healthcheck: *at-work

  beat:
    <<: *portal
    command: beat --alive-file /tmp/alive
    healthcheck: *at-work

  proxy:
    image: caddy:2
    restart: unless-stopped
    environment:
      GPUYARD_PUBLIC_URL: ${GPUYARD_PUBLIC_URL:-https://localhost}
      GPUYARD_TLS: ${GPUYARD_TLS:-internal}
      GPUYARD_TOOLS_URL: ${GPUYARD_TOOLS_URL:-https://tools.localhost}
      GPUYARD_TOOLS_TLS: ${GPUYARD_TOOLS_TLS:-internal}
    entrypoint:
      - sh
      - -euc
      - |
        export TOOLS_SITES="$$(echo "$$GPUYARD_TOOLS_URL" | sed 's|//|//*.|')"
        export PORTAL_HOST="$$(echo "$$GPUYARD_PUBLIC_URL" | sed -E 's,^.*//\[?,,; s,]?(:[0-9]+)?/*$$,,')"
        export GPUYARD_PUBLIC_URL="$${GPUYARD_PUBLIC_URL%/}" # Caddy would take the slash for a path
        caddy validate --config /etc/caddy/Caddyfile --adapter caddyfile # which makes the authority
        # The portal hands nodes its certificate, and must not see its key.
        own=$$XDG_DATA_HOME/caddy/pki/authorities/local/root.crt
        [ "$$GPUYARD_TLS" = internal ] || own=/certificates/ca.pem
        cat "$$own" >/authority/ca.pem 2>/dev/null || true
        exec caddy run --config /etc/caddy/Caddyfile --adapter caddyfile
    ports:
      - ${GPUYARD_HTTP_PORT:-80}:80
      - ${GPUYARD_HTTPS_PORT:-443}:${GPUYARD_HTTPS_PORT:-443}
    volumes:
      - ./deploy/Caddyfile:/etc/caddy/Caddyfile:ro
      - ./deploy/certificates:/certificates:ro
      - proxy:/data
      - authority:/authority
    networks: [front, nodes]
    depends_on:
      web:
        condition: service_healthy
      agents:
        condition: service_healthy
    healthcheck:
      <<: *checked
      test: wget -q -O /dev/null http://127.0.0.1:8080/healthz

  join: # runs once
    <<: *portal
    profiles: [simulated]
    restart: "no"
    entrypoint:
      - sh
      - -euc
      - |
        for gpus in a100:8:80 v100:4:32; do
          name=simulated-$${gpus%%:*}
          [ -e /nodes/$$name/identity.json ] ||
            gpuyard-agent join http://proxy:8080 "$$(gpuyard-server jointoken)" --no-run \
              --name $$name --simulate $$gpus --cpus 64 --memory-gib 512 \
              --state-dir /nodes/$$name
        done
    volumes:
      - data:/data
      - secrets:/secrets:ro
      - nodes:/nodes
    networks: [back, nodes]
    depends_on:
      proxy:
        condition: service_healthy

  simulated-a100:
    <<: *node
    command: --state-dir /nodes/simulated-a100

  simulated-v100:
    <<: *node
    command: --state-dir /nodes/simulated-v100

networks:
  back:
  front:
  nodes:

volumes:
  authority:
  data:
  nodes:
  postgres:
  proxy:
  secrets:
