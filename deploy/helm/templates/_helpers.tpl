{{/* The root of the evidence, as the fleet's pods see it. */}}
{{- define "sdcwatch.root" -}}
{{- with .Values.evidence.url -}}
{{- if not (hasPrefix "s3://" .) }}{{ fail "evidence.url must start with s3://" }}{{ end -}}
{{- trimSuffix "/" . -}}
{{- else -}}
/evidence
{{- end -}}
{{- end }}

{{/* Where the health checks write. Their claim has only their own folder. */}}
{{- define "sdcwatch.healthOut" -}}
{{ include "sdcwatch.root" . }}{{ if .Values.evidence.url }}/sdcwatch-health{{ end }}/nodes
{{- end }}

{{- define "sdcwatch.evidenceMount" -}}
{{- if not .Values.evidence.url }}
- {name: evidence, mountPath: /evidence}
{{- end }}
{{- end }}

{{- define "sdcwatch.evidenceVolume" -}}
{{- if not .Values.evidence.url }}
- name: evidence
  persistentVolumeClaim: {claimName: {{ required "give evidence.claim or evidence.url" .Values.evidence.claim | quote }}}
{{- end }}
{{- end }}

{{- define "sdcwatch.storeLogin" -}}
{{- with .Values.evidence.secret }}
- secretRef: {name: {{ quote . }}}
{{- end }}
{{- end }}

{{- define "sdcwatch.settings" -}}
{{- $root := include "sdcwatch.root" . -}}
{{- /* In a store, each job has a prefix of its own under that of its namespace. */ -}}
evidence = [{{ printf "%s/*%s" $root (ternary "/*" "" (ne .Values.evidence.url "")) | toJson }}]
dispatch.scheduler = "kubernetes"
dispatch.act = {{ .Values.fleet.act }}
dispatch.kubectl = ["kubectl", "--cache-dir=/tmp/kubectl"]
trust.namespaces = {{ toJson $root }}
trust.folders = [{{ printf "%s/sdcwatch-health" $root | toJson }}]
service.listen = "0.0.0.0:9464"
{{ .Values.fleet.settings }}
{{- end }}
