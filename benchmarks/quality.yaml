# The quality run. docs/benchmarks.md says where its three files come from, and how to point at them.
target: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
datasets:
  - {name: chat, source: ./data/chat.jsonl, limit: 256}
  - {name: code, source: ./data/code.jsonl, limit: 256}
  - {name: math, source: ./data/math.jsonl, limit: 256}
generation: {max_new_tokens: 96, temperature: 0}
training: {epochs: 4, draft_vocab_size: 4096, held_out: 0.08}
evaluation: {draft_length: 3, live_samples: 16}
