{{- define "maskd.name" -}}
{{ .Values.fullnameOverride | default .Release.Name }}
{{- end }}

{{- define "maskd.selector" -}}
app.kubernetes.io/name: maskd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the root, and more labels. The chart's own labels win. */}}
{{- define "maskd.labels" -}}
{{- $root := first . }}
{{- $own := include "maskd.selector" $root | fromYaml }}
{{- toJson (merge $own (last .) $root.Values.commonLabels) }}
{{- end }}

{{/* Takes the root, and more labels. */}}
{{- define "maskd.metadata" -}}
{{- $root := first . }}
{{- $release := dict "app.kubernetes.io/version" $root.Chart.AppVersion "app.kubernetes.io/managed-by" $root.Release.Service -}}
name: {{ include "maskd.name" $root | quote }}
labels: {{ include "maskd.labels" (list $root (merge $release (last .))) }}
{{- end }}

{{/* Takes an image's values, and the default tag. */}}
{{- define "maskd.image" -}}
{{- $image := first . }}
{{- $version := ternary (print "@" $image.digest) (print ":" ($image.tag | default (last .))) (ne $image.digest "") -}}
image: {{ print $image.repository $version | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{- define "maskd.serviceAccount" -}}
{{ .Values.serviceAccount.name | default (ternary (include "maskd.name" .) "default" .Values.serviceAccount.create) }}
{{- end }}
