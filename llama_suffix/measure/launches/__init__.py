"""Starting the servers under test and timing their requests."""
