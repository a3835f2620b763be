"""What every step needs: errors, files, processes, git, the settings and the project."""
