# For `promtool test rules`: a service that is well for five minutes, and then has every fault.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="warptape"}', values: 1+0x5 0+0x14}
      - {series: warptape_ready, values: 1+0x5 0+0x14}
      - {series: warptape_feed_connected, values: 1+0x5 0+0x14}
      - {series: warptape_oldest_unacknowledged_seconds, values: 0+0x5 20+60x14}
      - {series: warptape_journal_failing, values: 0+0x5 1+0x14}
      - {series: warptape_feed_lag_seconds, values: 1+0x5 15+0x14}
      - {series: warptape_journal_backlog_seconds, values: 2+0x5 30+0x14}
      - {series: warptape_feed_reconnects_total, values: 1+0x5 2+1x14}
      - {series: warptape_events_total, values: 0+1000x20}
      - {series: 'warptape_rejected_total{reason="bad_price"}', values: 0+1x5 50+50x14}
      - {series: warptape_gpu_memory_used_bytes, values: 50+0x5 99+0x14}
      - {series: warptape_gpu_memory_size_bytes, values: 100+0x20}
    promql_expr_test:
      - expr: count(ALERTS)
        eval_time: 5m
        exp_samples: []
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: "{}", value: 10}]
