"""How the user started this tool, so that a hint names a command that works in their shell."""

import os

# bootstrap.py and the `llama-suffix` script set the variable. Programs that we start must not inherit it.
PROGRAM = os.environ.pop("LLAMA_SUFFIX_PROGRAM", "invoke")
