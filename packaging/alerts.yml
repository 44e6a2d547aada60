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
          description: "Its last memory breakdown is in the latest recording in the agent's folder on {{ $labels.instance }}."
      - alert: SkillspyBlind
        # One burst is enough. The last part is for one that came before the first scrape.
        expr: >-
          max by (instance, skill) (
            skillspy_blind_spots > 0
            or label_replace(increase(skillspy_lost_events_total[30m]) > 0, "reason", "lost", "", "")
            or label_replace(increase(skillspy_dropped_evidence_total[30m]) > 0, "reason", "dropped", "", "")
            or increase(skillspy_unread_messages_total[30m]) > 0
            or (skillspy_unread_messages_total > 0 unless skillspy_unread_messages_total offset 30m)
          )
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "skillspy does not see all of {{ $labels.skill }}, so no finding does not mean clean"
          description: "The metric skillspy_gaps has the codes, and docs/coverage.md what to do about each."
      - alert: SkillspyNotTracing
        expr: skillspy_untraced_processes > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The agent on {{ $labels.instance }} does not trace all that it selects"
      - alert: SkillspySkillLost
        # Most nodes have no skill and skills move, so this looks at all agents together.
        expr: count by (skill) (last_over_time(skillspy_processes[1h])) unless count by (skill) (skillspy_processes)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "No agent traces {{ $labels.skill }} any more"
      - alert: SkillspyAgentDown
        # An agent is known by its job's name, or by what it has served.
        expr: >-
          up{job=~".*skillspy.*"} == 0
          or (up == 0 and on (job, instance) last_over_time(skillspy_untraced_processes[1d]))
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The agent on {{ $labels.instance }} does not answer, and nothing is traced there"
      - alert: SkillspyNoAgent
        expr: absent(skillspy_untraced_processes)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Prometheus has metrics from no skillspy agent"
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
