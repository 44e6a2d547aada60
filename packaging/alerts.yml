groups:
  - name: skillspy
    rules:
      - alert: SkillspyGraveFinding
        # A finding goes with its process, so one that restarts keeps the alert for a while.
        expr: max by (instance, skill, rule) (max_over_time(skillspy_open_findings{severity=~"critical|high"}[10m])) > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.rule }} in {{ $labels.skill }}"
          description: "Run `skillspy report` on the latest -finding.spy in the agent's folder on {{ $labels.instance }}."
      - alert: SkillspyFinding
        expr: sum by (instance, skill, rule) (skillspy_open_findings{severity="medium"}) > 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.rule }} in {{ $labels.skill }} has lasted an hour"
      - alert: SkillspyMemoryRunsOut
        expr: skillspy_memory_limit_seconds < 6 * 3600
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.skill }} reaches its {{ $labels.limit }} limit within {{ $value | humanizeDuration }}"
          description: "`skillspy dump` says where the memory is."
      - alert: SkillspyOomKill
        expr: increase(skillspy_oom_kills_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.skill }} exited as its cgroup counted an OOM kill"
          description: "Its last ledger is in the latest recording in the agent's folder on {{ $labels.instance }}."
      - alert: SkillspyBlind
        expr: >-
          max by (instance, skill) (
            skillspy_blind_spots > 0
            or label_replace(increase(skillspy_lost_events_total[10m]) > 0, "reason", "lost", "", "")
            or increase(skillspy_unread_messages_total[10m]) > 0
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "skillspy does not see all of {{ $labels.skill }}, so no finding does not mean clean"
      - alert: SkillspyNotTracing
        expr: >-
          skillspy_untraced_processes > 0
          or (skillspy_untraced_processes unless on (instance) skillspy_processes)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The agent on {{ $labels.instance }} traces nothing, or not all that it selects"
      - alert: SkillspyOverBudget
        expr: skillspy_overhead_ratio > 1.2 * skillspy_budget_ratio
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The probes cost {{ $labels.skill }} {{ $value | humanizePercentage }} of a core"
      - alert: SkillspyExportDrops
        expr: increase(skillspy_otlp_dropped_total[10m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The agent on {{ $labels.instance }} drops {{ $labels.signal }}"
