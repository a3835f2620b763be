"""The patch series: its files, its generated patches, and its commits in a work tree."""
