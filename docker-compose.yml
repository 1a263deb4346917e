# The portal on PostgreSQL and Redis. Agents run on the GPU nodes. See docs/admins.md.

x-portal: &portal
  build: .
  restart: unless-stopped
  environment:
    DATABASE_URL: postgresql://gpuyard:${POSTGRES_PASSWORD:?put one in .env}@postgres/gpuyard
    REDIS_URL: redis://redis/0
    GPUYARD_PUBLIC_URL: ${GPUYARD_PUBLIC_URL:-http://127.0.0.1:8000}
    # Passed on if they are set.
    FORWARDED_ALLOW_IPS:
    GPUYARD_EMAIL_FROM:
    GPUYARD_EMAIL_URL:
    GPUYARD_TOOLS_URL:
    GPUYARD_WEBHOOK_HOSTS:
    GPUYARD_OIDC_CLIENT_ID:
    GPUYARD_OIDC_CLIENT_SECRET:
    GPUYARD_OIDC_GROUPS_CLAIM:
    GPUYARD_OIDC_NAME:
    GPUYARD_OIDC_SCOPES:
    GPUYARD_OIDC_URL:
    GPUYARD_OIDC_USERNAME_CLAIM:
  volumes:
    - data:/data
  depends_on:
    postgres:
      condition: service_healthy
    redis:
      condition: service_started

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: gpuyard
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?put one in .env}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: pg_isready -h 127.0.0.1 -U gpuyard
      interval: 3s
      retries: 20

  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --save, ""] # it holds nothing that must survive

  web:
    <<: *portal
    command: web --host 0.0.0.0
    ports:
      - 127.0.0.1:8000:8000

  worker:
    <<: *portal
    command: worker --queue scheduler --queue telemetry

  forecast: # apart, so that running the scheduler forward shares no interpreter with the tick
    <<: *portal
    command: worker --queue forecast

  beat:
    <<: *portal
    command: beat

volumes:
  data:
  postgres:
