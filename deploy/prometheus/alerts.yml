groups:
  - name: service
    rules:
      - alert: RulewoodDown
        expr: up{job="rulewood"} == 0 or absent(up{job="rulewood"})
        for: 1m
        labels: {severity: critical}
        annotations: {summary: A replica cannot be scraped.}
      - alert: RulewoodCallsFailing
        expr: |
          sum(rate(rulewood_calls_total{status=~"INTERNAL|UNAVAILABLE|DATA_LOSS|RESOURCE_EXHAUSTED"}[5m]))
            / sum(rate(rulewood_calls_total[5m])) > 0.01
        for: 2m
        labels: {severity: critical}
        annotations: {summary: The error rate from server errors and exceeded limits is above 1%.}
      - alert: RulewoodSlow
        expr: |
          histogram_quantile(0.99, sum by (le) (rate(rulewood_call_seconds_bucket{method="Predict"}[5m]))) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: The p99 latency of Predict is above 50 ms.}
      - alert: RulewoodWorkersDying
        expr: increase(rulewood_worker_restarts_total[15m]) > 2
        labels: {severity: warning}
        annotations: {summary: Workers restarted more than twice in 15 minutes.}
      - alert: RulewoodStoreDown
        expr: rulewood_store_up == 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "The store is unreachable, so promoted versions are not loaded."}

  - name: decision-log
    rules:
      - alert: RulewoodJournalUnwritable
        expr: increase(rulewood_journal_failures_total[5m]) > 0
        labels: {severity: critical}
        annotations: {summary: Requests are rejected because journal writes are failing.}
      - alert: RulewoodJournalDamaged
        expr: rulewood_journal_damaged_files > 0
        labels: {severity: critical}
        annotations: {summary: A journal file is damaged. Run `rulewood decisions verify` to list any lost decisions.}
      - alert: RulewoodDecisionsNotShipped
        expr: rulewood_journal_age_seconds > 300 or increase(rulewood_shipping_failures_total[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: Journal entries are not being shipped to the store.}

  - name: models
    rules:
      - alert: RulewoodVersionNotLoading
        expr: increase(rulewood_reload_failures_total[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: A version cannot be loaded.}
      - alert: RulewoodReplicasDisagree
        expr: max by (model, alias) (rulewood_serving_version) != min by (model, alias) (rulewood_serving_version)
        for: 2m
        labels: {severity: warning}
        annotations: {summary: Replicas are serving different versions.}
      - alert: RulewoodUnseenCategories
        expr: |
          sum by (model, feature) (rate(rulewood_unseen_values_total[15m]))
            / on (model) group_left sum by (model) (rate(rulewood_predictions_total[15m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations: {summary: More than 5% of records contain a category not seen in training.}
      - alert: RulewoodOutOfRangeValues
        expr: |
          sum by (model, feature) (rate(rulewood_out_of_range_values_total[15m]))
            / on (model) group_left sum by (model) (rate(rulewood_predictions_total[15m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations: {summary: More than 5% of records contain a number far outside its training range.}
      - alert: RulewoodFeatureDrift
        expr: max by (model, version, feature) (rulewood_feature_psi > 0.25 and ignoring (feature) rulewood_drift_records >= 500)
        for: 30m
        labels: {severity: warning}
        annotations: {summary: A feature's PSI against the training distribution is above 0.25.}
      - alert: RulewoodScoreDrift
        expr: max by (model, version) (rulewood_score_psi > 0.25 and rulewood_drift_records >= 500)
        for: 30m
        labels: {severity: warning}
        annotations: {summary: The score's PSI against the training distribution is above 0.25.}
