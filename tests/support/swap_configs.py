"""llama-swap configs for tests that read or edit one."""

from llama_suffix.core.reading import read_text
from llama_suffix.swap.config import SwapConfig, parse

WINDOWS_CONFIG = r"""
apiKeys: [${env.SWAP_KEY}]
macros:
  root: C:\Program Files (x86)\llama
  server: '"${root}\b10488\llama-server.exe" --port ${PORT}'
  ctx: 4096
models:
  qwen:
    macros: {ctx: 131072}
    aliases: [default]
    env: ["ONEAPI_DEVICE_SELECTOR=level_zero:*", "HF_TOKEN=hush"]
    filters:
      setParamsByID: {"${MODEL_ID}:low": {top_k: "${ctx}"}, fast: {top_k: 1}}
    cmd: |
      # ${retired} --split-mode row
      ${server} \
      -m "${env.MODELS}\Bob's\new #1.gguf" --alias ${MODEL_ID}
      -c ${ctx} --chat-template-kwargs "{\"effort\": \"low\"}"
      --api-key hush --log-file D:\logs\prod.log --spec-type ngram-mod,draft-mtp
"""


def config_of(lab, text):
    path = lab.root / "config.yaml"
    path.write_bytes(text.encode())
    return SwapConfig({path: parse(read_text(path), path)})
