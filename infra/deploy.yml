# For the repository that holds your specs, as .github/workflows/deploy.yml.
# `plan` reads the adapters and data that the specs name, so the runner must be able to see them.
# Keep the repository private: a pull request's specs are read on your own runner.
name: exports
on:
  pull_request:
    paths: [specs/**]
  push:
    branches: [main]
    paths: [specs/**]

permissions:
  contents: read
env:
  QUANTSHIP: ${{ vars.QUANTSHIP }} # what pip installs: the same wheel or Git URL as on the workers
  DO_NOT_TRACK: "1"

jobs:
  plan:
    if: github.event_name == 'pull_request'
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v5
      - run: python3 -m venv .venv && .venv/bin/pip install "$QUANTSHIP"
      - run: .venv/bin/quantship plan specs/*.yaml
        env:
          HF_TOKEN: ${{ secrets.HF_READ_TOKEN }}

  deploy:
    if: github.event_name == 'push'
    runs-on: self-hosted
    concurrency: deploy
    steps:
      - uses: actions/checkout@v5
      - run: python3 -m venv .venv && .venv/bin/pip install "$QUANTSHIP"
      - run: .venv/bin/quantship deploy specs/*.yaml --pool gpu --prune --git "git@github.com:$GITHUB_REPOSITORY.git"
        env:
          PREFECT_API_URL: ${{ vars.PREFECT_API_URL }}
          PREFECT_API_AUTH_STRING: ${{ secrets.PREFECT_API_AUTH_STRING }}
