groups:
  - name: rollfleet-fleets
    rules:
      - alert: RollfleetGatewayDown
        expr: up{fleet!=""} == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The gateway of {{ $labels.fleet }} does not answer.
          description: Trainers cannot sample or publish. Read the fleet's conditions and the gateway's log.
      - alert: RollfleetPoolDown
        expr: >-
          sum without (state) (rollfleet_engines{state="ready"}) == 0 and rollfleet_waiting_samples > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Samples wait for pool {{ $labels.pool }} of {{ $labels.fleet }}, which has no ready engine.
          description: "`rollfleet status` gives the reason."
      - alert: RollfleetNoProgress
        expr: >-
          sum without (engine) (rate(rollfleet_generated_tokens_total[5m]) + rate(rollfleet_finished_samples_total[5m])) == 0
          and sum without (engine) (rollfleet_running_samples) + rollfleet_waiting_samples > 0
        for: 25m
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} of {{ $labels.fleet }} has held samples for half an hour, and sampled nothing.
          description: A trainer may have paused it, or put it to sleep, and then died.
      - alert: RollfleetEnginesMissing
        expr: >-
          rollfleet_wanted_engines - sum without (state) (rollfleet_engines{state="ready"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} of {{ $labels.fleet }} is {{ $value }} engines short.
          description: "`rollfleet status` gives the reason."
      - alert: RollfleetEnginesRestarting
        expr: increase(rollfleet_engine_restarts_total[30m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} of {{ $labels.fleet }} keeps losing engines, with cause {{ $labels.cause }}.
          description: The gateway's log has a line with the reason for each.
      - alert: RollfleetEngineBehind
        expr: rollfleet_version_lag > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.engine }} of {{ $labels.fleet }} is {{ $value }} versions behind."
          description: It takes no samples until it has caught up. Versions may come faster than it can apply them.
      - alert: RollfleetGroupsFailing
        expr: increase(rollfleet_failed_groups_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Groups keep failing in pool {{ $labels.pool }} of {{ $labels.fleet }}.
          description: Their clients get the errors. Logprobs that are not finite mean that training has diverged.
      - alert: RollfleetCacheFull
        expr: avg_over_time(rollfleet_kv_cache_usage_ratio[15m]) > 0.95
        for: 15m
        labels: {severity: info}
        annotations:
          summary: The KV cache of {{ $labels.engine }} in {{ $labels.fleet }} stays full.
          description: vLLM may be preempting samples and computing them again. Lower max_num_seqs, or add engines.
