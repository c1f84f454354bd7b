"""The runs and the report of the `study` command, which repeats the Mixture-of-Depths paper."""
