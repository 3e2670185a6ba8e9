"""`replaycli.report`: one HTML file with which to look at datasets and their episodes."""
