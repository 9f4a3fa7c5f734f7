#!/usr/bin/env bash
# Creates the work pools and the deployments on the server at PREFECT_API_URL. It is safe to run again.
# DRAFTMILL_RECIPE is the recipe that the forms start with.
set -euo pipefail
cd "$(dirname "$0")"
export DRAFTMILL_RECIPE="${DRAFTMILL_RECIPE:-demo}"

for pool in draftmill draftmill-datasets; do
  prefect work-pool inspect "$pool" >/dev/null 2>&1 || prefect --no-prompt work-pool create "$pool" --type process
done
prefect --no-prompt deploy --all --prefect-file prefect.yaml
