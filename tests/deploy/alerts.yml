# For `promtool test rules`.
rule_files: [../../deploy/prometheus/alerts.yml]
tests:
  - name: a healthy deployment with a worker on standby, and traffic that stops
    interval: 1m
    input_series:
      - {series: 'stream_bandit_shards{instance="a"}', values: 4+0x40}
      - {series: 'stream_bandit_shards{instance="b"}', values: 0+0x40}
      - {series: 'stream_bandit_alarm{name="clicks_stopped"}', values: 0+0x40}
      - {series: 'stream_bandit_alarms_raised_total{name="kafka_unavailable"}', values: 0+0x10 1+0x30}
      - {series: 'stream_bandit_decisions_total{reason="policy"}', values: 0+1000x20 20000+0x20}
      - {series: 'stream_bandit_decisions_total{reason="stale"}', values: 0+10x20 200+0x20}
      - {series: 'stream_bandit_decision_latency_seconds_bucket{le="0.1"}', values: 0+995x20 19900+0x20}
      - {series: 'stream_bandit_decision_latency_seconds_bucket{le="+Inf"}', values: 0+1000x20 20000+0x20}
    promql_expr_test:
      - {expr: "count_over_time(ALERTS[40m])", eval_time: 40m, exp_samples: []}

  - name: every worker goes away
    interval: 1m
    input_series:
      - {series: stream_bandit_shards, values: 4+0x5 stale}
    promql_expr_test:
      - expr: &firing sum by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 9m
        exp_samples:
          - {labels: '{alertname="StreamBanditNotServing", severity="critical"}', value: 1}

  - name: everything else goes wrong
    interval: 1m
    input_series:
      - {series: stream_bandit_shards, values: 0+0x20}
      - {series: 'stream_bandit_alarm{name="clicks_stopped", instance="a"}', values: 1+0x20}
      - {series: 'stream_bandit_alarm{name="clicks_stopped", instance="b"}', values: 1+0x20}
      - {series: 'stream_bandit_alarm{name="nothing_eligible"}', values: 1+0x20}
      - {series: 'stream_bandit_decisions_total{reason="policy"}', values: 0+900x20}
      - {series: 'stream_bandit_decisions_total{reason="stale"}', values: 0+100x20}
      - {series: 'stream_bandit_decision_latency_seconds_bucket{le="0.1"}', values: 0+900x20}
      - {series: 'stream_bandit_decision_latency_seconds_bucket{le="0.2"}', values: 0+1000x20}
      - {series: 'stream_bandit_decision_latency_seconds_bucket{le="+Inf"}', values: 0+1000x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="StreamBanditNotServing", severity="critical"}', value: 1}
          - {labels: '{alertname="StreamBanditRequestsGoStale", severity="critical"}', value: 1}
          - {labels: '{alertname="StreamBanditSlowDecisions", severity="warning"}', value: 1}
          - {labels: '{alertname="StreamBanditServingAlarm", severity="critical"}', value: 1}
          - {labels: '{alertname="StreamBanditAlarm", severity="warning"}', value: 1}

  - name: short outages that no scrape sees
    interval: 1m
    input_series:
      - {series: stream_bandit_shards, values: 4+0x20}
      - {series: 'stream_bandit_alarms_raised_total{name="database_rewound"}', values: 0+0x15 1+0x5}
      - {series: 'stream_bandit_alarms_raised_total{name="rebuilding_state"}', values: 0+1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="StreamBanditDatabaseRewound", severity="warning"}', value: 1}
          - {labels: '{alertname="StreamBanditAlarmRecurs", severity="warning"}', value: 1}

  - name: an alarm that stops serving pages, and one that does not only warns
    interval: 1m
    input_series:
      - {series: stream_bandit_shards, values: 4+0x20}
      - {series: 'stream_bandit_alarm{name="shards_unserved"}', values: 1+0x20}
      - {series: 'stream_bandit_alarm{name="settings_differ"}', values: 1+0x20}
    promql_expr_test:
      - expr: sum by (name, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{name="shards_unserved", severity="critical"}', value: 1}
          - {labels: '{name="settings_differ", severity="warning"}', value: 1}
