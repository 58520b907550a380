"""The HTTP server in front of a fleet. It imports neither torch nor vLLM."""

# The exit code for a failure that starting again would not cure.
REFUSED_EXIT_CODE = 3
