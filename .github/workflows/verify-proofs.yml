# An example of the action. In another repository, `uses` names this one and a commit: OWNER/REPOSITORY@COMMIT.
name: Verify proofs

on: workflow_dispatch

permissions:
  contents: read

jobs:
  verify:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Install Rust 1.100, which the action needs to build counterfoil
        run: |
          rustup toolchain install 1.100 --profile minimal
          rustup default 1.100
      - uses: ./
        with:
          policy: verify/example/trust.policy
          proofs: verify/example
          junit: reports/proofs.xml
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: proof-report
          path: reports/proofs.xml
