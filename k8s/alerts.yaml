# Prometheus rules, for its `rule_files` or a PrometheusRule's `spec`. The job is called groupmesh.
groups:
  - name: groupmesh
    rules:
      - alert: ServiceDown
        expr: up{job="groupmesh"} == 0
        for: 5m
        annotations: {summary: "{{ $labels.instance }} does not answer"}
      - alert: RedisOutOfMemory
        expr: max(groupmesh_redis_out_of_memory) == 1
        for: 1m
        annotations: {summary: "Redis refuses writes, so every run waits. Raise its maxmemory"}
      - alert: NoEngine
        expr: min(groupmesh_gateway_engines) == 0
        for: 10m
        annotations: {summary: "A gateway has no engine that takes requests"}
      - alert: RunStandsStill
        expr: max by (run) (changes(groupmesh_run_step[1h])) == 0
        for: 1h
        annotations: {summary: "{{ $labels.run }} has made no step. `groupmesh runs show` says why"}
      - alert: TrainerKeepsRestarting
        expr: max by (run) (groupmesh_host_starts) > 2
        for: 1m
        annotations: {summary: "The trainer of {{ $labels.run }} restarts with no new step"}
      - alert: SamplerDiffersFromTrainer
        expr: max by (run) (groupmesh_run_logprob_gap) > 0.5
        for: 30m
        annotations: {summary: "{{ $labels.run }} may be training on other weights' samples"}
