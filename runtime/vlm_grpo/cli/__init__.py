"""One module per command. Each parses its arguments, calls the library and formats the result."""
