# docker compose -f deploy/compose.yaml up --build
services:
  maskd:
    build: ..
    image: maskd:0.3.0
    command: [serve, "--metrics-listen=0.0.0.0:9464"]
    read_only: true
    cap_drop: [ALL]
    restart: unless-stopped
    stop_grace_period: 30s
    volumes: ["maskd:/run/maskd"]

  vllm:
    build:
      context: ../client
      dockerfile_inline: |
        FROM vllm/vllm-openai:v0.36.0
        COPY . /tmp/maskd-client
        RUN pip install /tmp/maskd-client
    command:
      - HuggingFaceTB/SmolLM2-135M-Instruct
      - --scheduler-cls=maskd_client.engines.vllm.Scheduler
    environment:
      MASKD_TARGET: unix:/run/maskd/maskd.sock
    depends_on:
      maskd: {condition: service_healthy}
    ports: ["127.0.0.1:8000:8000"]
    shm_size: 8g
    volumes: ["maskd:/run/maskd"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

volumes:
  maskd:
    driver_opts: {type: tmpfs, device: tmpfs, o: "size=512m,uid=10001,gid=10001,mode=0700"}
