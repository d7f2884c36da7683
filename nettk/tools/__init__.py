"""The command line, and checks that users run."""
