"""Results as JSON, in the terminal, and as Markdown and HTML."""
