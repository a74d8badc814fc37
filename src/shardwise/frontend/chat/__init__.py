"""Chats, in the caller: rendering messages with the model's template, and splitting its reply into fields."""
