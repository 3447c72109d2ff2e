# Prometheus alert rules for sdcwatch fleet serve.
# Set the external label sdcwatch_runbooks to the URL of the folder that has your runbooks.
groups:
  - name: sdcwatch-fleet
    rules:
      - alert: SdcwatchNodeOut
        expr: max by (node, state, runbook) (sdcwatch_fleet_node_out{state!="in_repair"})
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is {{ $labels.state }}"
          description: Read the evidence with sdcwatch fleet explain.
          runbook_url: '{{ or $externalLabels.sdcwatch_runbooks "docs/runbooks" }}/{{ $labels.runbook }}.md'
      - alert: SdcwatchBreakerTripped
        expr: max(sdcwatch_fleet_breaker_tripped) == 1
        labels: {severity: critical}
        annotations:
          summary: The breaker has tripped, so no node is taken out
          description: sdcwatch fleet status says why. Once the cause has gone, run sdcwatch fleet reset-breaker.
          runbook_url: '{{ or $externalLabels.sdcwatch_runbooks "docs/runbooks" }}/storm-guard.md'
      - alert: SdcwatchRefusesToAct
        expr: max by (guard) (sdcwatch_fleet_refusals{urgent="true", guard!="breaker"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The guard {{ $labels.guard }} holds back an action"
          description: Jobs may be computing wrongly. sdcwatch fleet status says why.
          runbook_url: '{{ or $externalLabels.sdcwatch_runbooks "docs/runbooks" }}/storm-guard.md'
      - alert: SdcwatchNeedsAttention
        expr: max by (guard) (sdcwatch_fleet_warnings{urgent="true"}) > 0
        labels: {severity: warning}
        annotations:
          summary: "A card needs a person ({{ $labels.guard }})"
          description: sdcwatch fleet status names it.
          runbook_url: '{{ or $externalLabels.sdcwatch_runbooks "docs/runbooks" }}/storm-guard.md'
      - alert: SdcwatchNoLeader
        expr: absent(sdcwatch_fleet_leader == 1 and time() - sdcwatch_fleet_last_pass_timestamp_seconds < 900)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No instance is following the evidence
          description: The service is down or stuck, or cannot use its ledger. Read its log.
          runbook_url: '{{ or $externalLabels.sdcwatch_runbooks "docs/runbooks" }}/fleet-service.md'
      - alert: SdcwatchSchedulerUntold
        expr: max((sdcwatch_fleet_pending_actions + 1 - sdcwatch_fleet_scheduler_up) and sdcwatch_fleet_acting == 1) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The scheduler is not in line with the ledger
          description: A bad node may still take work. sdcwatch fleet plan lists what waits.
          runbook_url: '{{ or $externalLabels.sdcwatch_runbooks "docs/runbooks" }}/fleet-service.md'
      - alert: SdcwatchEvidenceUnreadable
        expr: max(sdcwatch_fleet_unreadable_folders) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Some evidence cannot be read, or is not trusted
          description: The service's log names the folders.
          runbook_url: '{{ or $externalLabels.sdcwatch_runbooks "docs/runbooks" }}/fleet-service.md'
      - alert: SdcwatchAlertsUnsent
        expr: max(sdcwatch_fleet_unsent_alerts) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The webhook takes no alerts
          description: They are kept, and tried again. The service's log has the answer.
          runbook_url: '{{ or $externalLabels.sdcwatch_runbooks "docs/runbooks" }}/fleet-service.md'
      - alert: SdcwatchJobGivenUp
        expr: max by (job_id) (sdcwatch_job_given_up) == 1
        labels: {severity: critical}
        annotations:
          summary: "Job {{ $labels.job_id }} has met a fault, and could not be restarted"
          description: sdcwatch status on its evidence says why.
          runbook_url: '{{ or $externalLabels.sdcwatch_runbooks "docs/runbooks" }}/silent-corruption.md'
