# Everything here comes from the replay server's metrics, so it holds wherever the others run.
groups:
  - name: millpond-rates
    rules:
      - record: millpond:insert_rate
        expr: rate(millpond_table_inserted_steps_total[30s])
      - record: millpond:sample_rate
        expr: rate(millpond_table_sampled_steps_total[30s])
      - record: millpond:learner_blocked_ratio
        expr: rate(millpond_table_sampler_blocked_seconds_total[2m]) / (millpond_table_samplers > 0)
      - record: millpond:actor_blocked_ratio
        expr: avg without (actor, host) (rate(millpond_fleet_blocked_seconds_total[2m]))
      - record: millpond:stale_ratio
        expr: >-
          sum without (reason) (rate(millpond_table_dropped_steps_total{reason="stale"}[2m]))
          / (rate(millpond_table_inserted_steps_total[2m]) > 0)

  - name: millpond-alerts
    rules:
      - alert: MillpondLearnerStarved
        expr: millpond:learner_blocked_ratio > 0.9 and on (instance) millpond_run_finished == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: >-
            The learner of table {{ $labels.table }} waits for batches
            {{ $value | humanizePercentage }} of the time. Add actors, if they are not blocked too.
      - alert: MillpondActorsBlocked
        expr: millpond:actor_blocked_ratio > 0.9 and on (instance) millpond_run_finished == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: >-
            Actors wait for credit or room {{ $value | humanizePercentage }} of the time.
            The learner is down, or there are more actors than it and max_lag can use.
      - alert: MillpondStaleDrops
        expr: millpond:stale_ratio > 0.05 and on (instance) millpond_run_finished == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: >-
            Table {{ $labels.table }} drops {{ $value | humanizePercentage }} of its steps as stale.
            Raise its max_lag or its lease_seconds.
      - alert: MillpondNoActors
        expr: millpond_connected_actors == 0 and millpond_run_finished == 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: The run is not finished, and no actor is connected.
      - alert: MillpondServerDown
        expr: absent(millpond_run_finished)
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: No replay server answers Prometheus.
