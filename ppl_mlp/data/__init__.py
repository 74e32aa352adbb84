"""Reading tables, checking and encoding their columns, and splitting their rows."""
