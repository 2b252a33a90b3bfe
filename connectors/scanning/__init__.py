"""Compiled readers of JSON text. They share a folder, as compiled code is cached by its folder's sources."""
