# For `promtool test rules`. In each case the job or the broker "bad" must raise its alert, and no
# other may raise any.
rule_files: [../../../deploy/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="j",instance="bad"}', values: 1x5 0x70}
      - {series: 'fedmq_build_info{job="j",instance="bad",version="1"}', values: 1x5 stale}
      - {series: 'up{job="j",instance="no-broker"}', values: 0x75}
      - {series: 'up{job="j",instance="good"}', values: 1x68 0 1x5}
      - {series: 'fedmq_build_info{job="j",instance="good",version="1"}', values: 1x75}

      - {series: 'fedmq_loop_silence_seconds{instance="bad"}', values: 0x60 60+60x15}
      - {series: 'fedmq_loop_silence_seconds{instance="good"}', values: 0.1x75}

      - {series: 'process_resident_memory_bytes{instance="bad"}', values: 95x75}
      - {series: 'fedmq_memory_limit_bytes{instance="bad"}', values: 100x75}
      - {series: 'process_resident_memory_bytes{instance="good"}', values: 85x75}
      - {series: 'fedmq_memory_limit_bytes{instance="good"}', values: 100x75}

      - {series: 'fedmq_job_state{job_name="bad",state="failed"}', values: 1x75}
      - {series: 'fedmq_job_state{job_name="good",state="aborted"}', values: 1x75}
      - {series: 'fedmq_job_state{job_name="bad",state="waiting"}', values: 1x75}
      - {series: 'fedmq_job_state{job_name="recent",state="waiting"}', values: _x30 1x45}

      - {series: 'fedmq_job_open_task_seconds{job_name="bad"}', values: 0+60x75}
      - {series: 'fedmq_job_task_duration_seconds_sum{job_name="bad"}', values: 600x75}
      - {series: 'fedmq_job_task_duration_seconds_count{job_name="bad"}', values: 10x75}
      - {series: 'fedmq_job_open_task_seconds{job_name="long"}', values: 0+60x75}
      - {series: 'fedmq_job_task_duration_seconds_sum{job_name="long"}', values: 36000x75}
      - {series: 'fedmq_job_task_duration_seconds_count{job_name="long"}', values: 10x75}
      - {series: 'fedmq_job_open_task_seconds{job_name="quick"}', values: 30x75}
      - {series: 'fedmq_job_task_duration_seconds_sum{job_name="quick"}', values: 1x75}
      - {series: 'fedmq_job_task_duration_seconds_count{job_name="quick"}', values: 10x75}

      - {series: 'fedmq_job_sites{job_name="bad",phase="away"}', values: 2x75}
      - {series: 'fedmq_job_sites{job_name="good",phase="away"}', values: 0x67 1x7}

      - {series: 'fedmq_job_results_total{job_name="bad",result="accepted"}', values: 0+7x75}
      - {series: 'fedmq_job_results_total{job_name="bad",result="late"}', values: 0+1x75}
      - {series: 'fedmq_job_results_total{job_name="bad",result="failed"}', values: 0+1x75}
      - {series: 'fedmq_job_results_total{job_name="good",result="accepted"}', values: 0+9x75}
      - {series: 'fedmq_job_results_total{job_name="good",result="late"}', values: 0+1x75}
    promql_expr_test:
      - expr: count by (alertname, instance, job_name) (ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples:
          - {labels: '{alertname="FedmqBrokerDown",instance="bad"}', value: 1}
          - {labels: '{alertname="FedmqBrokerStuck",instance="bad"}', value: 1}
          - {labels: '{alertname="FedmqMemoryLow",instance="bad"}', value: 1}
          - {labels: '{alertname="FedmqJobFailed",job_name="bad"}', value: 1}
          - {labels: '{alertname="FedmqJobWaiting",job_name="bad"}', value: 1}
          - {labels: '{alertname="FedmqRoundSlow",job_name="bad"}', value: 1}
          - {labels: '{alertname="FedmqSitesAway",job_name="bad"}', value: 1}
          - {labels: '{alertname="FedmqResultsLeftOut",job_name="bad"}', value: 1}
    alert_rule_test:
      - alertname: FedmqSitesAway
        eval_time: 70m
        exp_alerts:
          - exp_labels: {job_name: bad, phase: away, severity: warning}
            exp_annotations: {summary: "Job bad has disconnected sites: 2"}

  # Each pod is deleted after 5 minutes. Its replacement has another address.
  - interval: 1m
    input_series:
      - {series: 'up{job="j",namespace="n",pod="crashing",instance="a"}', values: 1x5 stale}
      - {series: 'fedmq_build_info{job="j",namespace="n",pod="crashing",instance="a"}', values: 1x5 stale}
      - {series: 'up{job="j",namespace="n",pod="crashing",instance="b"}', values: _x6 0x20}
      - {series: 'up{job="j",namespace="n",pod="pending",instance="c"}', values: 1x5 stale}
      - {series: 'fedmq_build_info{job="j",namespace="n",pod="pending",instance="c"}', values: 1x5 stale}
      - {series: 'up{job="j",namespace="n",pod="healthy",instance="d"}', values: 1x5 stale}
      - {series: 'fedmq_build_info{job="j",namespace="n",pod="healthy",instance="d"}', values: 1x5 stale}
      - {series: 'up{job="j",namespace="n",pod="healthy",instance="e"}', values: _x7 1x20}
      - {series: 'fedmq_build_info{job="j",namespace="n",pod="healthy",instance="e"}', values: _x7 1x20}
      - {series: 'up{job="j",namespace="n",pod="no-broker",instance="f"}', values: 0x26}
    alert_rule_test:
      - alertname: FedmqBrokerDown
        eval_time: 9m
        exp_alerts:
          - exp_labels: {job: j, namespace: "n", pod: crashing, severity: critical}
            exp_annotations: {summary: "The broker crashing cannot be scraped"}
          - exp_labels: {job: j, namespace: "n", pod: pending, severity: critical}
            exp_annotations: {summary: "The broker pending cannot be scraped"}
