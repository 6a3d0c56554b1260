# Alert rules for zcstore's targets, relays and exports. Add this file to Prometheus's rule_files.
groups:
  - name: zcstore
    rules:
      - alert: ZcstorePoolFilling
        expr: zcstore_target_pool_free_bytes / zcstore_target_pool_total_bytes < 0.15
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Pool {{ $labels.pool }} has less than 15% of its storage free.

      - alert: ZcstorePoolAlmostFull
        expr: zcstore_target_pool_free_bytes / zcstore_target_pool_total_bytes < 0.05
        labels: { severity: critical }
        annotations:
          summary: Pool {{ $labels.pool }} is almost full, and its volumes' writes will soon fail.

      - alert: ZcstorePoolUnavailable
        expr: zcstore_target_pool_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Pool {{ $labels.pool }} is unavailable. The target's log says why.

      - alert: ZcstoreVolumeUnavailable
        expr: zcstore_target_volume_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Volume {{ $labels.volume }} is unavailable or stalled. The target's log says why.

      - alert: ZcstoreRequestsSlow
        expr: zcstore_target_volume_oldest_request_seconds >= 2
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: Requests keep waiting seconds for the storage of volume {{ $labels.volume }}.

      - alert: ZcstoreVolumeErrors
        expr: increase(zcstore_target_volume_errors_total[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: The storage of volume {{ $labels.volume }} has failed requests.

      - alert: ZcstoreReloadFailed
        expr: zcstore_target_last_reload_failed == 1 or zcstore_relay_last_reload_failed == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The latest reload has failed, so a restart of this server may fail too.

      - alert: ZcstoreTargetDown
        expr: zcstore_relay_link_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The relay cannot reach the target at {{ $labels.target }}.

      - alert: ZcstoreExportDisconnected
        expr: zcstore_export_connected == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The export has no connection to its volume, so its requests wait.

      - alert: ZcstoreGuestMissing
        expr: zcstore_export_guest_missing == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: A running guest has not reconnected to its export, so its disk hangs.

      - alert: ZcstoreGuestWaitsForClaim
        expr: zcstore_export_waiting_for_claim == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: A guest cannot have its volume, so its disk hangs. The export's log says why.

      - alert: ZcstoreGuestWaitsForSpace
        expr: zcstore_export_waiting_for_space == 1
        labels: { severity: critical }
        annotations:
          summary: A guest's writes wait until its volume's storage has room.

      - alert: ZcstoreExportWithoutGuest
        expr: zcstore_export_guest_connected == 0
        for: 1h
        labels: { severity: info }
        annotations:
          summary: The export keeps its volume in use, and has had no guest for an hour.
