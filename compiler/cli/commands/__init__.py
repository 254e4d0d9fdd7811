"""One module for each command, with SUMMARY, EXAMPLE, `configure(parser)` and `execute(arguments)`.

`accc --help` imports them all, so each imports its work inside `execute`.
"""
