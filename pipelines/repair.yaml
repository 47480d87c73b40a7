# yaml-language-server: $schema=../docs/spec.schema.json
# A 4-bit checkpoint that vLLM cannot split across 3 GPUs, repaired with no calibration.
#
# With a model of your own, `model` would name that checkpoint and `align` would come first. To keep
# the download small, the first step here makes one: AWQ with a single group in each row.
name: repair
model: HuggingFaceTB/SmolLM2-135M-Instruct
target: {tensor_parallel: [1, 3]}
steps:
  - {uses: quantize, id: broken, method: rtn, format: awq, group_size: -1, skip: mlp}
  - uses: align # take this line out, and `plan` says why it is needed
  - uses: check-shards
  - uses: smoke
    max_tokens: 64
    require: {no_loops: false, stop: false} # the first step's rounding is crude, and stays so
  - uses: publish
    to: ../exports/repair
    keep: 3
