# A drafter for Kimi-K2.5 on one host with eight GPUs, from 88,000 prompts. It has not run on real hardware.
#
#   draftmill doctor kimi-k2.5 --rehearse --set store=s3://BUCKET/PREFIX --set engine.launch.python=/opt/sglang/bin/python
#
# Then `draftmill run`, with the same keys. SGLang's memory fraction and the concurrency follow from the cards.
#
# States take 30 kB a token: about 5 TB if samples average 2,048 tokens. `draftmill plan` does the sums, and
# docs/reference/hidden-states.md has ways to shrink that or store none. --until tokenize needs no GPU.
store: s3://YOUR_BUCKET/draftmill/kimi-k2.5
target:
  model: moonshotai/Kimi-K2.5
  trust_remote_code: true    # Its tokenizer is Python code, which also renders the tools.
  thinking: true
engine:
  kind: sglang
  launch: {tp: 8}
datasets:    # With the longest answer, a sample stays within 32,768 tokens.
  - {name: B1_glaive, max_prompt_tokens: 16384}
  - {name: B2_opencodeinstruct, max_prompt_tokens: 16384}
  - {name: B3_magicoder, max_prompt_tokens: 16384}
  - {name: B4_mixturethoughts, max_prompt_tokens: 16384}
  - {name: B5_openthoughts, max_prompt_tokens: 16384}
  - {name: B6_ultrachat, max_prompt_tokens: 16384}
  - {name: B7_sharegpt, max_prompt_tokens: 16384}
  - {name: B8_sweagent, max_prompt_tokens: 16384}
generation: {max_new_tokens: 16384, temperature: 1.0, top_p: 0.95}
extraction: {layers: [3, 31, 59]}
training: {processes: 8}
