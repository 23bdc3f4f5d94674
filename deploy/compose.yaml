# A whole deployment on one machine, with made-up traffic. For trying things out: one broker, and no TLS.
#   docker compose -f deploy/compose.yaml up --build

x-settings: &settings
  STREAM_BANDIT_BROKERS: kafka:19092
  STREAM_BANDIT_DATABASE: postgresql://bandit:bandit@postgres/bandit
  STREAM_BANDIT_REPLIES: "true"

x-stream-bandit: &stream-bandit
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  environment: *settings
  depends_on:
    init:
      condition: service_completed_successfully

services:
  kafka:
    image: apache/kafka:4.1.1
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_LISTENERS: INTERNAL://:19092,HOST://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: INTERNAL://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INTERNAL:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:19092"]
      interval: 10s
      timeout: 10s
      retries: 12

  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: bandit
      POSTGRES_PASSWORD: bandit
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, because the server that runs during the first set-up answers on its socket too.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, bandit]
      interval: 2s
      retries: 30

  init:
    <<: *stream-bandit
    command: [init, --partitions, "4"]
    depends_on:
      kafka:
        condition: service_healthy
      postgres:
        condition: service_healthy

  worker:
    <<: *stream-bandit
    command: [run]
    environment:
      <<: *settings
      STREAM_BANDIT_METRICS_HOST: 0.0.0.0
      STREAM_BANDIT_METRICS_PORT: "9464"
    deploy:
      replicas: 2
    restart: unless-stopped
    stop_grace_period: 45s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:9464/readyz')"]
      interval: 5s
      start_period: 60s

  traffic:
    <<: *stream-bandit
    # This is a trial deployment, so the traffic goes on when you send requests of your own.
    command: [simulate, --rate, "200", --allow-real-traffic]
    depends_on:
      worker:
        condition: service_healthy

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro"]

  grafana:
    image: grafana/grafana:12.1.0
    profiles: [monitoring]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/stream-bandit.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/stream-bandit.json:ro

volumes:
  kafka:
  postgres:
