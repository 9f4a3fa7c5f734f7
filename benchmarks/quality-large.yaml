# The large quality run, which takes minutes on a GPU. docs/benchmarks.md says where its three files come from.
target: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
datasets:
  - {name: chat, source: ./data/chat.jsonl, limit: 1000}
  - {name: code, source: ./data/code.jsonl, limit: 1000}
  - {name: math, source: ./data/math.jsonl, limit: 1000}
drafters: [dspark, dflash, dflash2, eagle3, ngram]
generation: {max_new_tokens: 256, temperature: 0}
training: {epochs: 3, batch_tokens: 2048, held_out: 0.08}
evaluation: {live_samples: 0}
