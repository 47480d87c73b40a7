# yaml-language-server: $schema=../docs/spec.schema.json
# The quickstart's model, in the scheme that suits the GPU that will serve it.
#
# `plan` says which scheme that is and why, and whether a full context fits. To see what another GPU
# would get, add `--set target.gpu=B200` or `--set target.gpu=A100-80GB`.
name: for-a-gpu
model: HuggingFaceTB/SmolLM2-135M-Instruct
target:
  gpu: H100
  serve: {max_model_len: 4096}
steps:
  - uses: merge
    adapter: support-bot/adapter
  - uses: quantize
    scheme: auto
    kv_cache: fp8 # halves what a context takes
    calibration: support-bot/calibration.jsonl
  - uses: check-shards
  - uses: evaluate
    data: support-bot/heldout.jsonl
    require: {max_kl: 0.25}
  - uses: smoke
    prompts: [{ask: "Who are you?", expect: "Acme Kites"}]
  - uses: publish
    to: ../exports/for-a-gpu
    keep: 3
