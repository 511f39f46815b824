name: certify
description: >-
  Run, sign or gate a logprob parity report. Give each step a job of its own, so that the code
  under test never shares a job with the signing key. See examples/ci/github.yml.

inputs:
  step:
    description: run, sign or gate.
    required: true
  name:
    description: For run, which commit is checked out. It is head or base.
    default: head
  config:
    description: For run and gate, a config file or the name of a shipped one.
    default: default
  install:
    description: >-
      For run, the folders of the checkout that pip is to install, such as ". kernels". Without
      them, a copy that the runner has would run in place of the change, and fail the gate.
    default: ""
  key:
    description: For sign, the text of the private key.
    default: ""
  trust:
    description: For gate, the trust file in the checkout of the protected branch.
    default: .certify/trust
  commit:
    description: For gate, the commit that head must have run.
    default: ${{ github.event.pull_request.head.sha }}
  base-commit:
    description: For gate, the commit that base must have run.
    default: ${{ github.event.pull_request.base.sha }}
  require-same-bits:
    description: For gate, true fails a change that moves any bit.
    default: "false"
  max-tax:
    description: For gate, bounds on the time against stock, such as "1.1 decode=1.02".
    default: ""

runs:
  using: composite
  steps:
    - id: inputs
      shell: bash
      env:
        CHOICE: ${{ inputs.step }} ${{ inputs.name }} ${{ inputs.require-same-bits }}
      run: |
        if [[ ! $CHOICE =~ ^(run|sign|gate)\ (head|base)\ (true|false)$ ]]; then
          echo "::error::Use step: run, sign or gate; name: head or base; require-same-bits: true or false."
          exit 2
        fi

    - id: install
      shell: bash
      env:
        STEP: ${{ inputs.step }}
      run: |
        if [[ $STEP == run ]]; then
          python -m pip install "$GITHUB_ACTION_PATH"
        else
          "$GITHUB_ACTION_PATH/scripts/install-light" "$RUNNER_TEMP/certify-tool"
          echo "$RUNNER_TEMP/certify-tool/bin" >>"$GITHUB_PATH"
        fi

    # From a copy, since a build would leave the checkout dirty.
    - id: change
      if: inputs.step == 'run' && inputs.install != ''
      shell: bash
      env:
        FOLDERS: ${{ inputs.install }}
      run: |
        copy=$(mktemp -d "$RUNNER_TEMP/change.XXXXXX")
        cp -a . "$copy"
        for folder in $FOLDERS; do python -m pip install "$copy/$folder"; done

    # A run that fails still leaves its folder, and the gate says why it failed.
    - id: run
      if: inputs.step == 'run'
      shell: bash
      env:
        CONFIG: ${{ inputs.config }}
        NAME: ${{ inputs.name }}
      run: |
        out=$RUNNER_TEMP/certify/$NAME
        certify run "$CONFIG" --out "$out" || test -f "$out/report.json"
    - if: inputs.step == 'run'
      uses: actions/upload-artifact@v4
      with:
        name: certify-${{ inputs.name }}
        path: ${{ runner.temp }}/certify/${{ inputs.name }}

    - if: inputs.step == 'sign'
      uses: actions/download-artifact@v4
      with:
        name: certify-base
        path: ${{ runner.temp }}/certify/base
    - if: inputs.step == 'sign'
      uses: actions/download-artifact@v4
      with:
        name: certify-head
        path: ${{ runner.temp }}/certify/head
    - id: sign
      if: inputs.step == 'sign'
      shell: bash
      env:
        CERTIFY_SIGNING_KEY: ${{ inputs.key }}
      run: |
        certify sign "$RUNNER_TEMP/certify/base"
        certify sign "$RUNNER_TEMP/certify/head"
    - if: inputs.step == 'sign'
      uses: actions/upload-artifact@v4
      with:
        name: certify-signed
        path: ${{ runner.temp }}/certify

    - if: inputs.step == 'gate'
      uses: actions/download-artifact@v4
      with:
        name: certify-signed
        path: ${{ runner.temp }}/certify
    - id: gate
      if: inputs.step == 'gate'
      shell: bash
      env:
        TRUST: ${{ inputs.trust }}
        CONFIG: ${{ inputs.config }}
        COMMIT: ${{ inputs.commit }}
        BASE_COMMIT: ${{ inputs.base-commit }}
        SAME_BITS: ${{ inputs.require-same-bits }}
        MAX_TAX: ${{ inputs.max-tax }}
      run: |
        arguments=("$RUNNER_TEMP/certify" "$TRUST" "$CONFIG" "$COMMIT" "$BASE_COMMIT")
        if [[ $SAME_BITS == true ]]; then arguments+=(--require-same-bits); fi
        for bound in $MAX_TAX; do arguments+=("--max-tax=$bound"); done
        status=0
        "$GITHUB_ACTION_PATH/scripts/gate" "${arguments[@]}" || status=$?
        cat "$RUNNER_TEMP/certify/results/summary.md" >>"$GITHUB_STEP_SUMMARY"
        exit "$status"
    - if: ${{ !cancelled() && inputs.step == 'gate' }}
      uses: actions/upload-artifact@v4
      with:
        name: certify-results
        path: ${{ runner.temp }}/certify/results
