"""gate, bench, tune and compare."""
