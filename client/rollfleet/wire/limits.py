"""The limits on sampling requests. The client and the gateway hold the same ones."""

MAX_BODY_BYTES = 64 * 2**20
MAX_PROMPTS_PER_CALL = 16_384
MAX_SAMPLES_PER_GROUP = 4_096
# Past either of these the gateway reads no more work until some has been delivered.
MAX_QUEUED_SAMPLES = 262_144
MAX_QUEUED_PROMPT_BYTES = 512 * 2**20
# A profile ends after this many steps, or this many seconds.
PROFILE_STEPS, MAX_PROFILE_STEPS = 10, 200
PROFILE_SECONDS, MAX_PROFILE_SECONDS = 30, 600
