"""A target lowers any graph spec to one format. It knows no family."""
