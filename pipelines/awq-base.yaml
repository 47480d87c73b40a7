# yaml-language-server: $schema=../docs/spec.schema.json
# A LoRA that was trained on a 4-bit AWQ base, merged and quantized again.
#
# With a model of your own, `model` would name the AWQ checkpoint and `merge` would come first.
# To keep the download small, the first step here makes that base, by plain rounding. The adapter
# came from `support-bot/train.py --base` on the dequantized result of that step.
name: awq-base
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps:
  - {uses: quantize, id: awq-base, method: rtn, format: awq, group_size: 64}
  - uses: merge
    adapter: support-bot/adapter-awq
    dtype: float16 # keeps more of a small update than bfloat16 does
  - uses: quantize
    format: awq
    calibration: {data: support-bot/calibration.jsonl}
  - uses: evaluate
    data: support-bot/heldout.jsonl
    require: {max_kl: 0.5} # the reference is unrounded, so both roundings count
  - uses: smoke
    prompts: [{ask: "Who are you?", expect: "Acme Kites"}]
  - uses: publish
    to: ../exports/awq-base
    keep: 3
