# Prometheus rules for fedmq brokers. docs/monitoring.md has the remedy for each alert.
groups:
  - name: fedmq
    rules:
      # Targets that exported fedmq_build_info in the last day and are not up. Pods are matched by
      # name: a replacement has a different instance label, and a pending pod is not a target.
      - alert: FedmqBrokerDown
        expr: >-
          (group by (job, instance) (last_over_time(fedmq_build_info{pod=""}[1d]))
          and on (job, instance) up == 0)
          or (group by (job, namespace, pod) (last_over_time(fedmq_build_info{pod!=""}[1d]))
          unless on (job, namespace, pod) up == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The broker {{ or $labels.pod $labels.instance }} cannot be scraped"

      - alert: FedmqBrokerStuck
        expr: fedmq_loop_silence_seconds > 30
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The event loop of the broker {{ $labels.instance }} is blocked"

      - alert: FedmqMemoryLow
        expr: process_resident_memory_bytes / fedmq_memory_limit_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The broker {{ $labels.instance }} uses over 90% of its memory limit"

      - alert: FedmqJobFailed
        expr: fedmq_job_state{state="failed"} == 1
        labels: {severity: critical}
        annotations:
          summary: "Job {{ $labels.job_name }} has failed"

      - alert: FedmqJobWaiting
        expr: fedmq_job_state{state="waiting"} == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.job_name }} has waited an hour for its sites or its controller"

      - alert: FedmqRoundSlow
        expr: >-
          fedmq_job_open_task_seconds > 600 and fedmq_job_open_task_seconds
          > 5 * fedmq_job_task_duration_seconds_sum / fedmq_job_task_duration_seconds_count
        labels: {severity: warning}
        annotations:
          summary: "A round of job {{ $labels.job_name }} has exceeded five times the mean duration"

      - alert: FedmqSitesAway
        expr: fedmq_job_sites{phase="away"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.job_name }} has disconnected sites: {{ $value }}"

      - alert: FedmqResultsLeftOut
        expr: >-
          sum without (result) (increase(fedmq_job_results_total{result!="accepted"}[1h]))
          / sum without (result) (increase(fedmq_job_results_total[1h])) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.job_name }} excluded over 20% of its results in the last hour"
