"""Local branches for pull requests to upstream. Nothing here pushes or opens anything."""
