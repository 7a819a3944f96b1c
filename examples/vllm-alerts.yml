# Prometheus alert rules for vLLM servers that run PdxferConnector. List this file in `rule_files`.
groups:
  - name: pdxfer
    rules:
      # Clients that leave cause only the outcomes that are left out here. Any other is a fault,
      # which the policy `recompute` hides from clients.
      - alert: PdxferTransfersFailing
        expr: >
          sum by (instance, role, outcome) (increase(vllm:pdxfer_requests_total{
            outcome!~"done|skipped|Cancelled|Aborted|Unclaimed|Preempted"}[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Transfers on {{ $labels.instance }} end in {{ $labels.outcome }}."

      # A client that leaves between the router's two calls leaves one such prompt behind.
      - alert: PdxferPromptsUnclaimed
        expr: >
          sum by (instance) (rate(vllm:pdxfer_requests_total{outcome="Unclaimed"}[5m]))
          / sum by (instance) (rate(vllm:pdxfer_requests_total{role="prefill"}[5m])) > 0.25
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No decode asks for many of the prompts that {{ $labels.instance }} computes."

      - alert: PdxferDecodeRecomputes
        expr: >
          sum by (instance) (rate(vllm:pdxfer_recomputed_tokens_total[5m]))
          / sum by (instance) (rate(vllm:prompt_tokens_total[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} computes over a tenth of its prompts' tokens again."

      - alert: PdxferBlocksQuarantined
        expr: max by (instance) (vllm:pdxfer_quarantined_blocks) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A paused or hung prefill holds blocks of {{ $labels.instance }}."

      # A call that storage answers is no error, even if it takes no page, as on a full disk.
      - alert: PdxferStorageFailing
        expr: >
          sum by (instance) (increase(vllm:pdxfer_cache_storage_errors_total[5m])) > 0
          or sum by (instance) (increase(vllm:pdxfer_cache_page_events_total{event="lost"}[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The storage behind the cache of {{ $labels.instance }} is failing."
