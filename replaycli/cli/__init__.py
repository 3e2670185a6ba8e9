"""The command line. Only this package uses typer and rich, and only it prints."""
