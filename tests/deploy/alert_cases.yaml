# Each alert is quiet for the first ten minutes of its series, and fires later.
rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - series: 'up{job="maskd",instance="a"}'
        values: 1x10 0x30
    alert_rule_test:
      - {alertname: MaskdDown, eval_time: 9m}
      - alertname: MaskdDown
        eval_time: 35m
        exp_alerts:
          - exp_labels: {instance: a, job: maskd, severity: critical}
            exp_annotations:
              summary: a does not answer.
              action: Read its log and its last exit. If it ran out of memory, raise the limit or lower --cache-bytes.
  - interval: 1m
    input_series:
      - series: 'maskd_client_unavailable_total{instance="a"}'
        values: 0x10 1+1x30
      - series: 'maskd_client_fallbacks_total{instance="a"}'
        values: 0x41
    alert_rule_test:
      - {alertname: MaskdEnginesCutOff, eval_time: 9m}
      - alertname: MaskdEnginesCutOff
        eval_time: 35m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: a finds no daemon for its constrained requests.
              action: Run python -m maskd_client.doctor in that container, and check MASKD_TARGET and its credentials.
  - interval: 1m
    input_series:
      - series: 'maskd_step_duration_seconds_bucket{instance="a",le="0.01"}'
        values: 0+100x10 1000x30
      - series: 'maskd_step_duration_seconds_bucket{instance="a",le="0.25"}'
        values: 0+100x41
      - series: 'maskd_step_duration_seconds_bucket{instance="a",le="+Inf"}'
        values: 0+100x41
    alert_rule_test:
      - {alertname: MaskdSlowSteps, eval_time: 9m}
      - alertname: MaskdSlowSteps
        eval_time: 35m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: One step in a hundred takes over 50 ms on a.
              action: Look for one costly grammar in maskd status. Otherwise add cores and --workers, or replicas.
  - interval: 1m
    input_series:
      - series: 'maskd_queued_compiles{instance="a"}'
        values: 0 50 0x8 9x30
    alert_rule_test:
      - {alertname: MaskdCompileBacklog, eval_time: 9m}
      - alertname: MaskdCompileBacklog
        eval_time: 35m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: Compiles are queueing on a.
              action: Raise --compilers, or lower --compile-timeout. Give requests a tenant so that they take turns.
  - interval: 1m
    input_series:
      - series: 'maskd_worker_restarts_total{instance="a"}'
        values: 0x3 1x7 2+1x30
    alert_rule_test:
      - {alertname: MaskdWorkersRestarting, eval_time: 9m}
      - alertname: MaskdWorkersRestarting
        eval_time: 35m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: Workers keep ending on a.
              action: Find the quarantined grammar in maskd status and its request ids in the log. If there is none, raise the memory limit.
  - interval: 1m
    input_series:
      - series: 'maskd_rejected_calls_total{instance="a",code="resource_exhausted"}'
        values: 0x10 1+1x30
    alert_rule_test:
      - {alertname: MaskdAtALimit, eval_time: 9m}
      - alertname: MaskdAtALimit
        eval_time: 35m
        exp_alerts:
          - exp_labels: {instance: a, code: resource_exhausted, severity: warning}
            exp_annotations:
              summary: a is turning work away.
              action: Raise the flag that the engine's error names, or add replicas.
  - interval: 1m
    input_series:
      - series: 'maskd_refusals_total{instance="a",cause="keyword"}'
        values: 0x3 2x7 3+2x30
    alert_rule_test:
      - {alertname: MaskdRefusingGrammars, eval_time: 9m}
      - alertname: MaskdRefusingGrammars
        eval_time: 35m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: a keeps refusing grammars.
              action: Find the request ids in the log's "refused" lines, and run maskd check on their grammars.
  - interval: 1m
    input_series:
      - series: 'maskd_quarantines_total{instance="a"}'
        values: 0x30 1x10
    alert_rule_test:
      - {alertname: MaskdGrammarQuarantined, eval_time: 9m}
      - alertname: MaskdGrammarQuarantined
        eval_time: 35m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: A grammar stalled or crashed a worker on a.
              action: maskd status names the grammar, and the log has its request ids. Ask its sender to remove the ambiguity.
