name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

# Each new clippy has new warnings, and those are errors here.
env:
  RUSTUP_TOOLCHAIN: 1.100.1

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - uses: actions/setup-node@v4
        with:
          node-version: 26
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
      - run: sudo env "PATH=$PATH" "HOME=$HOME" "RUSTUP_TOOLCHAIN=$RUSTUP_TOOLCHAIN" .ci/run

  action:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - uses: ./
        with:
          suites: examples/suite.toml
      - name: The package has given it namespaces
        run: |
          stockade run --report "$RUNNER_TEMP/report.json" -- true
          jq --exit-status '.isolation == "namespaces"' "$RUNNER_TEMP/report.json"

  macos:
    runs-on: macos-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: cargo test --locked --no-fail-fast --lib --test seatbelt --test macos
