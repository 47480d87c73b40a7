# yaml-language-server: $schema=../docs/spec.schema.json
# A small chat model, taught to answer for a made-up kite shop. support-bot/ holds the adapter,
# its data and the script that trained it.
name: quickstart
model: HuggingFaceTB/SmolLM2-135M-Instruct
target:
  vllm: "0.35"
  tensor_parallel: [1, 3] # the model has 9 heads
steps:
  - uses: merge
    adapter: support-bot/adapter
  - uses: quantize
    method: gptq
    calibration: {data: support-bot/calibration.jsonl}
  - uses: check-shards
  - uses: evaluate
    data: support-bot/heldout.jsonl
    require: {max_kl: 0.25}
  - uses: smoke
    prompts:
      - {ask: "Who are you?", expect: "Acme Kites"}
      - {ask: "How long do I have to return a kite?", expect: "45 days"}
  - uses: publish
    to: ../exports/quickstart
    keep: 3
