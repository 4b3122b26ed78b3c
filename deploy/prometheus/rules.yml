# All but a learner's failed writes comes from the replay server, so it holds wherever the others run.
# A rate needs two scrapes in its range, so each rule has a range that holds two at one a minute.
groups:
  - name: millpond-rates
    rules:
      - record: millpond:insert_rate
        expr: >-
          rate(millpond_table_inserted_steps_total[30s])
          or (irate(millpond_table_inserted_steps_total[3m]) and millpond_table_inserted_steps_total)
      - record: millpond:sample_rate
        expr: >-
          rate(millpond_table_sampled_steps_total[30s])
          or (irate(millpond_table_sampled_steps_total[3m]) and millpond_table_sampled_steps_total)
      - record: millpond:learner_blocked_ratio
        expr: rate(millpond_table_sampler_blocked_seconds_total[3m]) / (millpond_table_samplers > 0)
      - record: millpond:actor_blocked_ratio
        expr: avg without (actor, host) (rate(millpond_fleet_blocked_seconds_total[3m]))
      - record: millpond:stale_ratio
        expr: >-
          sum without (reason) (rate(millpond_table_dropped_steps_total{reason="stale"}[3m]))
          / (rate(millpond_table_inserted_steps_total[3m]) > 0)

  - name: millpond-alerts
    rules:
      - alert: MillpondLearnerStarved
        # A learner rightly gets nothing from a shard that has no actors.
        expr: >-
          millpond:learner_blocked_ratio > 0.9 and on (instance) millpond_run_finished == 0
          unless on (instance) (millpond_shards > 1 and millpond_connected_actors == 0)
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
        expr: >-
          millpond_connected_actors == 0 and millpond_run_finished == 0
          unless (millpond_shards > 1 and on (namespace, job) millpond_connected_actors > 0)
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: The run is not finished, and no actor is connected.
      - alert: MillpondCannotSave
        expr: >-
          increase(millpond_failed_snapshots_total[10m]) > 0
          or increase(millpond_learner_failed_writes_total[10m]) > 0
        labels: { severity: critical }
        annotations:
          summary: >-
            {{ $labels.instance }} could not save a snapshot or a file of the run. Its disk may be
            full: its log has the cause.
      - alert: MillpondShardDown
        expr: count by (namespace, job) (millpond_shards) < max by (namespace, job) (millpond_shards)
        for: 3m
        labels: { severity: warning }
        annotations:
          summary: A shard does not answer Prometheus. The run goes on without its steps.
      - alert: MillpondServerDown
        expr: absent(millpond_run_finished)
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: No replay server answers Prometheus.
