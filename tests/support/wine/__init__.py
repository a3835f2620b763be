"""A Windows machine made of Wine and real Windows programs, on which the tool and its tests run."""
