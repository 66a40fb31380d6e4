name: Verify Counterfoil proofs
description: Checks proofs offline against a pinned policy, and fails the job if any is invalid.
branding:
  icon: check-circle
  color: green

inputs:
  policy:
    description: The pinned trust policy, from `counterfoil policy export`.
    required: true
  proofs:
    description: Proof files, or directories of `*.tlog-proof` files, one per line.
    required: true
  artifact:
    description: A file, logged with `counterfoil append --artifact`, that every proof must match.
  receipt:
    description: A receipt file that every proof must match.
  junit:
    description: The output path of a JUnit report.
  binary:
    description: A `counterfoil` binary. Without one, it is built from this action's checkout, which needs Rust 1.100.

# Inputs reach the shell only through `env`. An expression inside `run` would allow script injection.
runs:
  using: composite
  steps:
    - name: Build counterfoil
      if: inputs.binary == ''
      shell: bash
      # Builds outside the caller's repository, so that its toolchain file and Cargo settings do not apply.
      working-directory: ${{ github.action_path }}
      run: cargo install --locked --force --path cli --root "$RUNNER_TEMP/counterfoil"
    - name: Verify proofs
      shell: bash
      env:
        COUNTERFOIL_BINARY: ${{ inputs.binary || format('{0}/counterfoil/bin/counterfoil', runner.temp) }}
        COUNTERFOIL_POLICY: ${{ inputs.policy }}
        COUNTERFOIL_PROOFS: ${{ inputs.proofs }}
        COUNTERFOIL_ARTIFACT: ${{ inputs.artifact }}
        COUNTERFOIL_RECEIPT: ${{ inputs.receipt }}
        COUNTERFOIL_JUNIT: ${{ inputs.junit }}
      run: |
        # The output includes receipt text, which the runner must not interpret as workflow commands.
        resume_token=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')
        echo "::stop-commands::$resume_token"
        trap 'echo "::$resume_token::"' EXIT
        sh "$GITHUB_ACTION_PATH/scripts/verify-proofs" 2>&1
