name: stockade
description: Install stockade, and run suites that check a sandbox's policy

inputs:
  suites:
    description: Paths or patterns of suites, one on each line. With none, stockade is only installed
    default: ''
  junit:
    description: Where to write the results as JUnit XML
    default: ''

runs:
  using: composite
  steps:
    - name: Install stockade
      shell: bash
      run: |
        if command -v dpkg >/dev/null; then
          package=$("$GITHUB_ACTION_PATH/scripts/build-deb")
          # A job in a container is root, and has no sudo.
          if ((EUID == 0)); then dpkg --install "$package"; else sudo dpkg --install "$package"; fi
        else
          cargo install --locked --path "$GITHUB_ACTION_PATH"
        fi
    - name: Run the suites
      if: inputs.suites != ''
      shell: bash
      env:
        SUITES: ${{ inputs.suites }}
        JUNIT: ${{ inputs.junit }}
      run: |
        IFS=$'\n'
        # shellcheck disable=SC2086 # Lines are split and patterns are expanded.
        stockade test ${JUNIT:+"--junit=$JUNIT"} -- $SUITES
