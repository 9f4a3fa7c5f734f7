# The deployments, for work pools. deploy.sh applies them; docs/guides/operating.md explains them.
# Workers have draftmill installed, so no code is pulled.
name: draftmill
pull: []

definitions:
  form: &form
    name: draftmill
    parameters: {recipe: "{{ $DRAFTMILL_RECIPE }}"}
    work_pool: {name: draftmill}

deployments:
  - {<<: *form, entrypoint: draftmill.flows.deployed.build}
  - {<<: *form, entrypoint: draftmill.flows.deployed.build_data}
  - {<<: *form, entrypoint: draftmill.flows.deployed.train}
  - {<<: *form, entrypoint: draftmill.flows.deployed.evaluate}
  - <<: *form
    entrypoint: draftmill.flows.deployed.re_extract
    concurrency_limit: {limit: 1, collision_strategy: ENQUEUE}
    schedules:
      - {cron: "0 3 * * *", timezone: UTC, slug: nightly, active: false}    # Turn it on in the UI.
  - <<: *form
    entrypoint: draftmill.flows.deployed.follow
    concurrency_limit: {limit: 1, collision_strategy: ENQUEUE}
    schedules:
      - {cron: "0 4 * * 0", timezone: UTC, slug: weekly, active: false}
  # A pool of its own, so that a run that waits for its datasets never takes the place of one.
  - name: draftmill
    entrypoint: draftmill.flows.deployed.build_dataset
    work_pool: {name: draftmill-datasets}
