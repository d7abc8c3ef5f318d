name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install stable --profile minimal --component clippy,rustfmt
      - name: Run a command on the host as it comes, without namespaces
        run: |
          cargo build --locked
          stockade=$PWD/target/debug/stockade
          cd "$(mktemp -d)"
          "$stockade" run --report "$RUNNER_TEMP/report.json" -- true
          jq --exit-status '.isolation == "landlock" and .waived == []' "$RUNNER_TEMP/report.json"
      # Ubuntu withholds capabilities in user namespaces, and the tests cover both kinds of host.
      - name: Allow user namespaces on this throw-away machine
        run: sudo sysctl --write kernel.apparmor_restrict_unprivileged_userns=0
      - run: sudo env "PATH=$PATH" "HOME=$HOME" .ci/run

  macos:
    runs-on: macos-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install stable --profile minimal
      - run: cargo test --locked --no-fail-fast --lib --test seatbelt --test macos
