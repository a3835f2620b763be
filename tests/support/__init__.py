"""Stand-ins and helpers. No test lives here."""
