# The daemons are expected under job="maskd". maskd_client_* comes from the engines.
groups:
  - name: maskd
    rules:
      - alert: MaskdDown
        expr: up{job="maskd"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."
          action: Read its log and its last exit. If it ran out of memory, raise the limit or lower --cache-bytes.

      - alert: MaskdEnginesCutOff
        expr: rate(maskd_client_unavailable_total[5m]) + rate(maskd_client_fallbacks_total[5m]) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} finds no daemon for its constrained requests."
          action: Run python -m maskd_client.doctor in that container, and check MASKD_TARGET and its credentials.

      - alert: MaskdSlowSteps
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(maskd_step_duration_seconds_bucket[5m]))) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One step in a hundred takes over 50 ms on {{ $labels.instance }}."
          action: Look for one costly grammar in maskd status. Otherwise add cores and --workers, or replicas.

      - alert: MaskdCompileBacklog
        expr: min_over_time(maskd_queued_compiles[5m]) > 4
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Compiles are queueing on {{ $labels.instance }}."
          action: Raise --compilers, or lower --compile-timeout. Give requests a tenant so that they take turns.

      - alert: MaskdWorkersRestarting
        expr: increase(maskd_worker_restarts_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "Workers keep ending on {{ $labels.instance }}."
          action: Find the quarantined grammar in maskd status and its request ids in the log. If there is none, raise the memory limit.

      - alert: MaskdAtALimit
        expr: rate(maskd_rejected_calls_total{code="resource_exhausted"}[5m]) > 0 or rate(maskd_sequence_failures_total{cause="overloaded"}[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is turning work away."
          action: Raise the flag that the engine's error names, or add replicas.

      - alert: MaskdRefusingGrammars
        expr: sum by (instance) (increase(maskd_refusals_total[15m])) > 10
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing grammars."
          action: Find the request ids in the log's "refused" lines, and run maskd check on their grammars.

      - alert: MaskdGrammarQuarantined
        expr: increase(maskd_quarantines_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A grammar stalled or crashed a worker on {{ $labels.instance }}."
          action: maskd status names the grammar, and the log has its request ids. Ask its sender to remove the ambiguity.
