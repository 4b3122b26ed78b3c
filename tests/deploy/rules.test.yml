# For `promtool test rules`. Samples are 10 s apart.
rule_files: [../../deploy/prometheus/rules.yml]
evaluation_interval: 10s

tests:
  - name: a healthy run has its rates, and no alert
    interval: 10s
    input_series:
      - { series: 'millpond_run_finished{instance="s"}', values: 0x60 }
      - { series: 'millpond_connected_actors{instance="s"}', values: 2x60 }
      - { series: 'millpond_table_samplers{instance="s",table="t"}', values: 2x60 }
      - { series: 'millpond_table_inserted_steps_total{instance="s",table="t"}', values: 0+1000x60 }
      - { series: 'millpond_table_sampled_steps_total{instance="s",table="t"}', values: 0+800x60 }
      - series: millpond_table_sampler_blocked_seconds_total{instance="s",table="t"}
        values: 0+10x60 # half the time of each of two samplers
      - series: millpond_table_dropped_steps_total{instance="s",table="t",reason="stale"}
        values: 0+10x60
      - series: millpond_table_dropped_steps_total{instance="s",table="t",reason="writer_lost"}
        values: 0+190x60
      - { series: 'millpond_fleet_blocked_seconds_total{instance="s",actor="a"}', values: 0+10x60 }
      - { series: 'millpond_fleet_blocked_seconds_total{instance="s",actor="b"}', values: 0+5x60 }
    promql_expr_test:
      - expr: round(millpond:insert_rate)
        eval_time: 10m
        exp_samples: [{ labels: '{instance="s",table="t"}', value: 100 }]
      - expr: round(millpond:sample_rate)
        eval_time: 10m
        exp_samples: [{ labels: '{instance="s",table="t"}', value: 80 }]
      - expr: round(100 * millpond:actor_blocked_ratio)
        eval_time: 10m
        exp_samples: [{ labels: '{instance="s"}', value: 75 }]
      - { expr: ALERTS, eval_time: 10m, exp_samples: [] }

  - name: waiting and dropping alert after five minutes, until the run finishes
    interval: 10s
    input_series:
      - { series: 'millpond_run_finished{instance="s"}', values: 0x60 1x30 }
      - { series: 'millpond_table_samplers{instance="s",table="t"}', values: 1x90 }
      - { series: 'millpond_table_inserted_steps_total{instance="s",table="t"}', values: 0+100x90 }
      - series: millpond_table_sampler_blocked_seconds_total{instance="s",table="t"}
        values: 0+9.5x90
      - series: millpond_table_dropped_steps_total{instance="s",table="t",reason="stale"}
        values: 0+25x90
      - { series: 'millpond_fleet_blocked_seconds_total{instance="s",actor="a"}', values: 0+10x90 }
    alert_rule_test:
      - alertname: MillpondLearnerStarved
        eval_time: 9m
        exp_alerts:
          - exp_labels: { severity: warning, instance: s, table: t }
            exp_annotations:
              summary: >-
                The learner of table t waits for batches 95% of the time.
                Add actors, if they are not blocked too.
      - alertname: MillpondActorsBlocked
        eval_time: 9m
        exp_alerts:
          - exp_labels: { severity: warning, instance: s }
            exp_annotations:
              summary: >-
                Actors wait for credit or room 100% of the time.
                The learner is down, or there are more actors than it and max_lag can use.
      - alertname: MillpondStaleDrops
        eval_time: 9m
        exp_alerts:
          - exp_labels: { severity: warning, instance: s, table: t }
            exp_annotations:
              summary: >-
                Table t drops 25% of its steps as stale. Raise its max_lag or its lease_seconds.
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 4m, exp_samples: [] }
      - { expr: ALERTS, eval_time: 12m, exp_samples: [] }

  - name: no actors alerts only in an unfinished run, and then the server goes
    interval: 10s
    input_series:
      - { series: 'millpond_run_finished{instance="s"}', values: 0x30 1x30 stale }
      - { series: 'millpond_connected_actors{instance="s"}', values: 0x61 stale }
    alert_rule_test:
      - { alertname: MillpondNoActors, eval_time: 2m, exp_alerts: [] }
      - alertname: MillpondNoActors
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: critical, instance: s }
            exp_annotations: { summary: "The run is not finished, and no actor is connected." }
      - { alertname: MillpondNoActors, eval_time: 10m, exp_alerts: [] }
      - { alertname: MillpondServerDown, eval_time: 10m, exp_alerts: [] }
      - alertname: MillpondServerDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: No replay server answers Prometheus. }

  - name: a shard without actors is no alarm while another has some, but a missing shard is
    interval: 10s
    input_series:
      - { series: 'millpond_shards{job="j",instance="a"}', values: 2x120 }
      - { series: 'millpond_shards{job="j",instance="b"}', values: 2x60 stale }
      - { series: 'millpond_run_finished{job="j",instance="a"}', values: 0x120 }
      - { series: 'millpond_run_finished{job="j",instance="b"}', values: 0x60 stale }
      - { series: 'millpond_connected_actors{job="j",instance="a"}', values: 0x120 }
      - { series: 'millpond_connected_actors{job="j",instance="b"}', values: 1x60 stale }
      - { series: 'millpond_table_samplers{job="j",instance="a",table="t"}', values: 1x120 }
      - series: millpond_table_sampler_blocked_seconds_total{job="j",instance="a",table="t"}
        values: 0+10x120
    promql_expr_test:
      - { expr: ALERTS, eval_time: 9m, exp_samples: [] }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - { labels: '{alertname="MillpondNoActors"}', value: 1 }
          - { labels: '{alertname="MillpondShardDown"}', value: 1 }

  - name: a server or a learner that cannot save raises an alert, which ends once it can
    interval: 1m
    input_series:
      - { series: 'millpond_run_finished{instance="s"}', values: 1x40 }
      - { series: 'millpond_failed_snapshots_total{instance="s"}', values: 0x4 1x35 }
      - { series: 'millpond_learner_failed_writes_total{instance="l"}', values: 0x9 7x30 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 4m, exp_samples: [] }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples: [{ labels: '{alertname="MillpondCannotSave"}', value: 2 }]
      - { expr: ALERTS, eval_time: 25m, exp_samples: [] }
