groups:
  - name: rollfleet-operator
    rules:
      - alert: RollfleetOperatorDown
        expr: (max(rollfleet_operator_leader) or vector(0)) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No Rollfleet operator holds the Lease.
          description: Fleets keep sampling and replacing engines, but changes to them are not applied.
      - alert: RollfleetOperatorFailing
        expr: rate(rollfleet_operator_reconcile_errors_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The Rollfleet operator keeps failing to reconcile.
          description: Its log names the fleet and the error.
      - alert: RollfleetFleetStalled
        expr: rollfleet_operator_fleet_condition{condition="Stalled",status="True"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.fleet_namespace }}/{{ $labels.fleet }} needs a fix: {{ $labels.reason }}."
          description: "`kubectl describe rolloutcluster` gives the cause in full."
