groups:
  - name: counterfoil
    rules:
      - alert: CounterfoilCannotAppend
        expr: counterfoil_healthy == 0
        for: 1m
      - alert: CounterfoilFork
        expr: counterfoil_forks > (counterfoil_forks offset 1d or 0 * counterfoil_forks)
      - alert: CounterfoilDamage
        expr: counterfoil_damaged_files > 0
        for: 10m
      - alert: CounterfoilQuorumLost
        expr: counterfoil_feed_cosignature_age_seconds > 180
      - alert: CounterfoilPeerDown
        expr: counterfoil_peer_connected == 0
        for: 5m
      - alert: CounterfoilPeerLagging
        expr: counterfoil_peer_lag_entries > 100000
        for: 10m
      - alert: CounterfoilPeerLying
        expr: delta(counterfoil_peer_faults[10m]) > 0
      - alert: CounterfoilOtherAlarm
        expr: counterfoil_alarms > counterfoil_forks
        for: 10m
  - name: counterfoil-shards
    rules:
      - alert: CounterfoilShardRefusing
        expr: counterfoil_shard_state{state="no_majority"} == 1
        for: 30s
      - alert: CounterfoilShardNeedsCeremony
        expr: counterfoil_shard_state{state=~"contested|stopped"} == 1
      - alert: CounterfoilShardLeftFrozen
        expr: counterfoil_shard_state{state="frozen"} == 1
        for: 30m
      - alert: CounterfoilMinterFlapping
        expr: delta(counterfoil_shard_token[10m]) > 3
      - alert: CounterfoilQuarantineGrew
        expr: delta(counterfoil_shard_quarantined_batches[1h]) > 0
      - alert: CounterfoilDoubleSpendsRefused
        expr: increase(counterfoil_refusals_total{code="spent"}[10m]) > 10
      - alert: CounterfoilSignExtendsOnly
        expr: counterfoil_signer_extends_only_alarm == 1
      - alert: CounterfoilPurposeKilled
        expr: counterfoil_signer_mode{mode="killed"} == 1
      - alert: CounterfoilRequesterSuspended
        expr: counterfoil_signer_requesters{state="suspended"} > 0
      - alert: CounterfoilRequestsHeld
        expr: counterfoil_signer_open_requests{state="held"} > 0
        for: 1h
      - alert: CounterfoilSignerFlooded
        expr: rate(counterfoil_signer_throttled_total[5m]) > 10
      - alert: CounterfoilSignerRefusing
        expr: increase(counterfoil_signer_requests_total{end=~"refused|expired"}[10m]) > 10
