"""llama.cpp as its makers publish it: sources, tags and release files, each verified and cached."""
