# Run deploy/make-secrets.sh once, then `docker compose up --build`. See docs/operations/deployment.md.
name: rulewood

x-rulewood: &rulewood
  build: .
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment:
    RULEWOOD_STORE_FILE: /run/secrets/store-url

services:
  postgres:
    image: postgres:17-bookworm
    restart: unless-stopped
    environment:
      POSTGRES_USER: rulewood
      POSTGRES_PASSWORD_FILE: /run/secrets/postgres-password
    secrets: [postgres-password]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Probe over TCP: the temporary server that initializes the database listens only on a Unix socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=rulewood]
      interval: 2s
      retries: 30

  train:
    <<: *rulewood
    command: [train, --config, /job/job.toml]
    secrets: [store-url]
    volumes: ["./deploy/job:/job:ro"]
    depends_on:
      postgres: {condition: service_healthy}

  rulewood:
    <<: *rulewood
    restart: unless-stopped
    # --insecure allows plaintext, because the ports are published only on loopback. Tokens are still required.
    command: [serve, --host, 0.0.0.0, --workers, "2", --tokens, /run/secrets/tokens.toml, --insecure]
    secrets: [store-url, tokens.toml]
    volumes: ["journal:/var/lib/rulewood"]
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:8080:8080"]
    stop_grace_period: 45s
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - from urllib.request import urlopen; urlopen("http://127.0.0.1:8080/v2/health/ready")
      interval: 10s
      start_period: 60s
    depends_on:
      postgres: {condition: service_healthy}
      train: {condition: service_completed_successfully}

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    secrets: [metrics-token]
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana-password
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/rulewood.json
    secrets: [grafana-password]
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]

volumes:
  grafana:
  journal:
  postgres:
  prometheus:

secrets:
  grafana-password: {file: deploy/secrets/grafana-password}
  metrics-token: {file: deploy/secrets/metrics-token}
  postgres-password: {file: deploy/secrets/postgres-password}
  store-url: {file: deploy/secrets/store-url}
  tokens.toml: {file: deploy/secrets/tokens.toml}
