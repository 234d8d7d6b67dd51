# Prometheus alert rules for dsec. Every gateway reports every node, hence each "max by (node)".
groups:
  - name: dsec
    rules:
      - alert: DsecSandboxesLost
        expr: max by (node) (increase(dsec_sandboxes_lost_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Node {{ $labels.node }} has lost sandboxes. Each one's trajectory ends with the reason.

      - alert: DsecNodeDown
        expr: max by (node) (dsec_node_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No gateway reaches node {{ $labels.node }}.

      - alert: DsecNodeFull
        expr: max by (node) (dsec_node_load) > 0.95
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Node {{ $labels.node }} is full, so creates wait or are refused.

      - alert: DsecDiskLow
        expr: max by (node) (dsec_node_disk_free_bytes) < 10e9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Node {{ $labels.node }} has under 10 GB free. At its floor it stops the largest writers.

      - alert: DsecStoreBehind
        expr: max by (node) (min_over_time(dsec_node_unarchived_logs[10m])) > 100
        labels: {severity: warning}
        annotations:
          summary: Node {{ $labels.node }} cannot move its trajectories to the store.

      - alert: DsecPlatformErrors
        expr: |
          sum by (instance) (rate(dsec_calls_total{code=~"internal|unavailable|unknown"}[5m]))
            / sum by (instance) (rate(dsec_calls_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of the calls to gateway {{ $labels.instance }} fail through the platform's fault.
