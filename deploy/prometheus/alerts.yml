# A job in a namespace is taken to be one deployment.
groups:
  - name: stream-bandit
    rules:
      - alert: StreamBanditNotServing
        expr: sum by (job, namespace) (stream_bandit_shards) == 0 or absent(stream_bandit_shards)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No worker owns a shard, so no request is answered. The workers' last log lines say why.

      - alert: StreamBanditRequestsGoStale
        expr: >
          sum by (job, namespace) (rate(stream_bandit_decisions_total{reason="stale"}[5m]))
          / sum by (job, namespace) (rate(stream_bandit_decisions_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of requests expire before a worker reaches them. Add workers, and check the clocks.

      - alert: StreamBanditSlowDecisions
        expr: >
          histogram_quantile(0.99,
          sum by (job, namespace, le) (rate(stream_bandit_decision_latency_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of decisions take more than 100 ms. Check the workers' CPU, and Kafka.

      # The workers judge these conditions themselves, so that the log and the pager agree.
      - alert: StreamBanditServingAlarm
        expr: >
          max by (job, namespace, name) (stream_bandit_alarm{
          name=~"falling_behind|nothing_eligible|requests_stalled|shards_unserved|loop_stuck|kafka_unavailable|partitions_unavailable|decisions_refused|replies_refused|replies_misaddressed|recovery_slow"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.name }}: the alarm_raised line in the workers' log gives the cause and the fix."

      - alert: StreamBanditAlarm
        expr: >
          max by (job, namespace, name) (stream_bandit_alarm{
          name!~"falling_behind|nothing_eligible|requests_stalled|shards_unserved|loop_stuck|kafka_unavailable|partitions_unavailable|decisions_refused|replies_refused|replies_misaddressed|recovery_slow"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }}: the alarm_raised line in the workers' log gives the cause and the fix."

      # These can be over between two scrapes, or never last long enough for the alerts above.
      - alert: StreamBanditDatabaseRewound
        expr: sum by (job, namespace) (increase(stream_bandit_alarms_raised_total{name="database_rewound"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The database lost commits, and the workers rebuilt them from Kafka. Check why it went back.

      - alert: StreamBanditAlarmRecurs
        expr: max by (job, namespace, name) (increase(stream_bandit_alarms_raised_total[15m])) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} keeps coming back. The alarm_raised lines in the workers' log give the cause."
