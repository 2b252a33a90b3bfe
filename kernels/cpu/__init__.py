"""The CPU back end: a program becomes a table of instructions, each a compiled loop over many steps."""
