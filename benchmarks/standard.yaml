# The standard run, which decides the defaults. docs/benchmarks.md says where its three files come from.
target: {model: HuggingFaceTB/SmolLM2-1.7B-Instruct}
datasets:
  - {name: chat, source: ./data/chat.jsonl}
  - {name: code, source: ./data/code.jsonl}
  - {name: math, source: ./data/math.jsonl}
drafters: [eagle3, dflash2]
generation: {max_new_tokens: 384, temperature: 0}
training: {held_out: 0.08}
