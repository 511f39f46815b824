# Include from .gitlab-ci.yml, and set CERTIFY_REPOSITORY and CERTIFY_COMMIT to a pinned copy of
# certify. docs/ci.md has the rest of the setup.
.certify:
  image: python:3.12
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  variables:
    GIT_STRATEGY: clone
    GIT_DEPTH: "0"
  before_script:
    - tool=$(mktemp -d)
    - git clone --quiet "$CERTIFY_REPOSITORY" "$tool"
    - git -C "$tool" checkout --quiet "$CERTIFY_COMMIT"

certify-run:
  extends: .certify # Add the tags of your GPU runner, and an image with your engines.
  parallel:
    matrix:
      - NAME: [head, base]
  script:
    - pip install "$tool"
    - if [ "$NAME" = base ]; then git checkout --quiet "$CI_MERGE_REQUEST_DIFF_BASE_SHA"; fi
    # The change under test, from a copy, since a build would leave the checkout dirty.
    # Leave these two lines out if the checkout is no Python package.
    - change=$(mktemp -d) && cp -a . "$change"
    - pip install "$change"
    # A run that fails still leaves its folder, and the gate says why it failed.
    - certify run .certify/config.yaml --out "certify-runs/$NAME" || test -f "certify-runs/$NAME/report.json"
  artifacts:
    paths: [certify-runs/$NAME]

# The only job with CERTIFY_SIGNING_KEY, which is scoped to this environment. It checks nothing out.
certify-sign:
  extends: .certify
  needs: [certify-run]
  environment:
    name: certify-signing
    action: access
  variables:
    GIT_STRATEGY: empty
  script:
    - (unset CERTIFY_SIGNING_KEY; cd "$tool"; scripts/install-light light)
    - $tool/light/bin/certify sign certify-runs/base
    - $tool/light/bin/certify sign certify-runs/head
  artifacts:
    paths: [certify-runs]

certify-gate:
  extends: .certify
  needs: [certify-sign]
  script:
    - (cd "$tool"; scripts/install-light light)
    - export PATH="$tool/light/bin:$PATH"
    - protected=$(mktemp -d)
    - git fetch --quiet origin "$CI_DEFAULT_BRANCH"
    - git worktree add --quiet --detach "$protected" FETCH_HEAD
    - cd "$protected"
    - >-
      "$tool/scripts/gate" "$CI_PROJECT_DIR/certify-runs" .certify/trust .certify/config.yaml
      "$CI_COMMIT_SHA" "$CI_MERGE_REQUEST_DIFF_BASE_SHA"
  artifacts:
    when: always
    paths: [certify-runs/results]
    reports:
      junit: certify-runs/results/*.xml
