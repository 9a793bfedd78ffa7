"""One typed schema, and the dialects that translate into it. No torch."""
