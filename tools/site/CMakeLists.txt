# The tests and the benchmarks link this part too.
sdcwatch_part(sdcwatch_ledger STATIC
  fleet/policy/policy.cpp fleet/ledger/health_reports.cpp fleet/ledger/incidents.cpp fleet/ledger/ledger.cpp
  fleet/ledger/postgres.cpp fleet/ledger/repairs.cpp fleet/ledger/attempt_reports.cpp fleet/ledger/sqlite.cpp)
sdcwatch_embed_sqlite(sdcwatch_ledger)
sdcwatch_add_libpq_headers(sdcwatch_ledger)

sdcwatch_part(sdcwatch_fleet OBJECT
  fleet/fleet_command.cpp fleet/dispatch/dispatch.cpp fleet/dispatch/hook.cpp fleet/dispatch/kubernetes.cpp
  fleet/dispatch/slurm.cpp fleet/service/service.cpp fleet/settings.cpp
  fleet/views/explain.cpp fleet/views/view.cpp fleet/views/status.cpp
  fleet/diagnostics/acceptance.cpp fleet/diagnostics/tasks.cpp fleet/ingest/ingest.cpp fleet/ingest/trust.cpp)
sdcwatch_embed_toml(sdcwatch_fleet)

sdcwatch_part(sdcwatch_on_call OBJECT
  cost/cost_command.cpp incidents/incidents_command.cpp fleet/site.cpp cost/month.cpp
  incidents/incident_view.cpp incidents/review.cpp incidents/ticket.cpp fleet/inventory/inventory.cpp
  fleet/remedies/drill.cpp fleet/remedies/remedies.cpp)

# That part holds common/http_client.cpp, which only the commands of this folder use.
sdcwatch_add_curl_headers(sdcwatch_commands)
