# The whole pipeline in a few minutes on a laptop's CPU. It shows the steps; 192 prompts are too few for a good drafter.
# The prompts are model-written for this project, in the eight areas B1-B8.
target: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
datasets:
  - {name: B1_function_calling, source: ./demo/function_calling.jsonl}
  - {name: B2_code_writing, source: ./demo/code_writing.jsonl}
  - {name: B3_code_editing, source: ./demo/code_editing.jsonl}
  - {name: B4_word_problems, source: ./demo/word_problems.jsonl}
  - {name: B5_math_reasoning, source: ./demo/math_reasoning.jsonl}
  - {name: B6_explanations, source: ./demo/explanations.jsonl}
  - {name: B7_everyday_chat, source: ./demo/everyday_chat.jsonl}
  - {name: B8_software_engineering, source: ./demo/software_engineering.jsonl}
generation: {max_new_tokens: 32}
training: {epochs: 4, draft_vocab_size: 2048, batch_tokens: 512, held_out: 0.15}
evaluation: {live_samples: 4}
