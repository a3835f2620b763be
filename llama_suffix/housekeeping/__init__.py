"""init, status and clean, which concern the project as a whole."""
