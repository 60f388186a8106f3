"""The auxiliary commands: speed, doctor, export, fetch, data check, inspect and check-plugin."""
