# Copy to .github/workflows/certify.yml, and replace OWNER/REPOSITORY@COMMIT by a pinned copy of
# certify. docs/ci.md has the rest of the setup.
name: certify
on: pull_request
permissions:
  contents: read

jobs:
  run:
    runs-on: ubuntu-latest # Or your GPU runner, with your engines installed.
    strategy:
      fail-fast: false
      matrix:
        name: [head, base]
    steps:
      - uses: actions/checkout@v5
        with:
          ref: ${{ github.event.pull_request[matrix.name].sha }}
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: OWNER/REPOSITORY@COMMIT
        with:
          step: run
          name: ${{ matrix.name }}
          install: . # The change under test. Leave it out if the checkout is no Python package.
          config: .certify/config.yaml

  # The only job with the key. It checks nothing out.
  sign:
    needs: run
    runs-on: ubuntu-latest
    environment: certify-signing
    steps:
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: OWNER/REPOSITORY@COMMIT
        with:
          step: sign
          key: ${{ secrets.CERTIFY_SIGNING_KEY }}

  # Make this the required check. It never skips, because a skipped check counts as a pass.
  gate:
    needs: sign
    if: always()
    runs-on: ubuntu-latest
    steps:
      - if: needs.sign.result != 'success'
        run: exit 1
      - uses: actions/checkout@v5
        with:
          ref: ${{ github.event.repository.default_branch }}
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: OWNER/REPOSITORY@COMMIT
        with:
          step: gate
          config: .certify/config.yaml
          trust: .certify/trust
