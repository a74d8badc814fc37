"""What one request may ask for. docs/reference/http-api.md states these."""

BODY_BYTES = 32 << 20
BODY_VALUES, BODY_OBJECTS = 1 << 21, 1 << 19  # any values; strings, lists and objects
PROMPTS, PROMPT_TOKENS = 2048, 1 << 21
MESSAGES, TOOLS = 10_000, 1024
SAMPLES, BEAMS = 128, 64
QUEUE = 4096  # sequences, running or waiting
SCHEMA_BYTES = 512 << 10
STOP_STRINGS, STOP_CHARACTERS = 64, 1024
BAD_WORDS = 1024
FORM_FIELDS, AUDIO_SECONDS = 64, 4 * 3600
TOP_LOGPROBS = 20
ECHOED_TOKENS = 1 << 20
TOKENIZED = 1 << 17  # or twice the context, if that is more
STORED_RESPONSES, STORED_BYTES = 10_000, 64 << 20  # of all requests together
