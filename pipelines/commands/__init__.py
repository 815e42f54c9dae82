"""The commands. Each builds an execution plan from the options, runs it and returns a result."""
