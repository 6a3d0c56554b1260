# For `promtool test rules`. In each case all is well at first, and wrong from the first minute on.
rule_files: [zcstore.rules.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'zcstore_target_pool_free_bytes{pool="vms"}', values: 50 10x99 }
      - { series: 'zcstore_target_pool_total_bytes{pool="vms"}', values: 100x100 }
    alert_rule_test:
      - { eval_time: 0m, alertname: ZcstorePoolFilling }
      - eval_time: 70m
        alertname: ZcstorePoolFilling
        exp_alerts:
          - exp_labels: { severity: warning, pool: "vms" }
            exp_annotations:
              summary: Pool vms has less than 15% of its storage free.
  - interval: 1m
    input_series:
      - { series: 'zcstore_target_pool_free_bytes{pool="vms"}', values: 10 4x99 }
      - { series: 'zcstore_target_pool_total_bytes{pool="vms"}', values: 100x100 }
    alert_rule_test:
      - { eval_time: 0m, alertname: ZcstorePoolAlmostFull }
      - eval_time: 70m
        alertname: ZcstorePoolAlmostFull
        exp_alerts:
          - exp_labels: { severity: critical, pool: "vms" }
            exp_annotations:
              summary: Pool vms is almost full, and its volumes' writes will soon fail.
  - interval: 1m
    input_series:
      - { series: 'zcstore_target_volume_up{volume="vms/a"}', values: 1 0x99 }
    alert_rule_test:
      - { eval_time: 0m, alertname: ZcstoreVolumeUnavailable }
      - eval_time: 70m
        alertname: ZcstoreVolumeUnavailable
        exp_alerts:
          - exp_labels: { severity: critical, volume: "vms/a" }
            exp_annotations:
              summary: Volume vms/a is unavailable or stalled. The target's log says why.
  - interval: 1m
    input_series:
      - { series: 'zcstore_target_volume_oldest_request_seconds{volume="vms/a"}', values: 0 3x99 }
    alert_rule_test:
      - { eval_time: 0m, alertname: ZcstoreRequestsSlow }
      - eval_time: 70m
        alertname: ZcstoreRequestsSlow
        exp_alerts:
          - exp_labels: { severity: warning, volume: "vms/a" }
            exp_annotations:
              summary: Requests keep waiting seconds for the storage of volume vms/a.
  - interval: 1m
    input_series:
      - { series: 'zcstore_relay_link_up{target="a:7420"}', values: 1 0x99 }
    alert_rule_test:
      - { eval_time: 0m, alertname: ZcstoreTargetDown }
      - eval_time: 70m
        alertname: ZcstoreTargetDown
        exp_alerts:
          - exp_labels: { severity: critical, target: "a:7420" }
            exp_annotations:
              summary: The relay cannot reach the target at a:7420.
  - interval: 1m
    input_series:
      - { series: 'zcstore_export_guest_connected{job="web"}', values: 1 0x99 }
    alert_rule_test:
      - { eval_time: 0m, alertname: ZcstoreExportWithoutGuest }
      - eval_time: 70m
        alertname: ZcstoreExportWithoutGuest
        exp_alerts:
          - exp_labels: { severity: info, job: "web" }
            exp_annotations:
              summary: The export keeps its volume in use, and has had no guest for an hour.
