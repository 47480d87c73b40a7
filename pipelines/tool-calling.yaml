# yaml-language-server: $schema=../docs/spec.schema.json
# A weekly retrain of a model that calls tools, judged by its calls. tool-calling/ holds two
# adapters, their data and the scripts that made them. Run it, and then try a week that went wrong:
#
#   quantship run pipelines/tool-calling.yaml --set merge.adapter=tool-calling/adapter-broken
#
# `grade` blocks that one, and its report shows each call beside the published version's.
name: tool-calling
model: HuggingFaceTB/SmolLM2-135M-Instruct
target:
  serve: {tool_call_parser: hermes, max_model_len: 512}
steps:
  - uses: merge
    adapter: tool-calling/adapter # it brings a chat template that knows tools
  - {uses: quantize, method: rtn, bits: 8}
  # These three share one start of vLLM.
  - uses: smoke
    prompts: {ask: "Who are you?", expect: "Acme Kites"}
    max_tokens: 48
  - uses: grade
    data: tool-calling/heldout.jsonl
    match: tool-call
    max_tokens: 48
    require: {min_score: 0.75, max_drop: 0.15}
  - uses: run
    command: python3 tool-calling/check_streaming.py
    serve: true
    inputs: [tool-calling/check_streaming.py, tool-calling/heldout.jsonl]
  - uses: publish
    to: ../exports/tool-calling
    keep: 3
