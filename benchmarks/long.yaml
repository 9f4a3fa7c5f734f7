# The long run: the standard run, on all 15,000 rows.
target: {model: HuggingFaceTB/SmolLM2-1.7B-Instruct}
datasets:
  - {name: chat, source: ./data/answered/chat.jsonl.gz, answers: generate}
  - {name: code, source: ./data/answered/code.jsonl.gz, answers: generate}
  - {name: math, source: ./data/answered/math.jsonl.gz, answers: generate}
drafters: [eagle3]
generation: {max_new_tokens: 384, temperature: 0}
training: {held_out: 0.08}
