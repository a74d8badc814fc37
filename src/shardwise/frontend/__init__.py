"""Caller: `LLM`, prompts, chats and detokenizing. `EngineClient` is its one door to the ranks."""
