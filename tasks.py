from invoke.program import Program

from llama_suffix.cli import list_commands
from llama_suffix.tasks import collection

ns = collection()
Program.display_with_columns = list_commands  # type: ignore[method-assign]
