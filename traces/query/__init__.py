"""Ask questions of a trace folder: filters, search, SQL and summaries."""
