# The whole pipeline in a few minutes on a laptop's CPU. The prompts are model-written for this project, in the schemas
# of B1-B8, and are read as the catalog reads those. Most are short questions of a few kinds, so that a drafter can
# learn them from so little data. Varied traffic takes thousands of prompts, and gives a lower acceptance length.
target: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
datasets:
  - {name: B1_glaive, source: ./demo/glaive.json, limit: 12, shuffle: true}
  - {name: B2_opencodeinstruct, source: ./demo/opencodeinstruct.parquet, limit: 64, shuffle: true}
  - {name: B3_magicoder, source: ./demo/magicoder.jsonl, limit: 48, shuffle: true}
  - {name: B4_mixturethoughts, source: ./demo/mixturethoughts.jsonl, limit: 48, shuffle: true}
  - {name: B5_openthoughts, source: ./demo/openthoughts.jsonl, limit: 48, shuffle: true}
  - {name: B6_ultrachat, source: ./demo/ultrachat.jsonl, limit: 64, shuffle: true}
  - {name: B7_sharegpt, source: ./demo/sharegpt.json, limit: 64, shuffle: true}
  - {name: B8_sweagent, source: ./demo/sweagent.jsonl, limit: 12, shuffle: true}
generation: {max_new_tokens: 32}
extraction: {mode: one_pass}
validation: {second_pass: 1}
training: {epochs: 4, batch_tokens: 1024, unroll_steps: 3, draft_vocab_size: 2048, held_out: 0.15}
evaluation: {live_samples: 2, sweep_samples: 16}
