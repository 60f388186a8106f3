"""Tables and their text formats."""
