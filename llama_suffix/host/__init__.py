"""What is installed on this machine. Nothing here changes it."""
