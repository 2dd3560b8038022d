"""Reads pictures and sounds from cells and from chats, and decodes them when a model needs them."""
